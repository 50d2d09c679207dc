"""Runs a console script in a process that is forked from one with torch already imported.

That saves the many seconds of a cold start. It cannot show a fault in the order of imports, or in
the interpreter's exit, so some tests of the shard and of the trainer start them cold.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["integration.support.preload"])


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use. `stdout` and `stderr` are named files."""

    def __init__(self, command, env=None, cwd=".", stdout=None, stderr=None):
        self.args = command
        outputs = {number: file.name for number, file in ((1, stdout), (2, stderr)) if file}
        env = dict(os.environ if env is None else env)
        self._process = _CONTEXT.Process(target=_run_script, args=(command, env, cwd, outputs))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.join()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run_script(command, env, cwd, outputs):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for number, path in outputs.items():
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
