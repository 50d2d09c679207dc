"""`make gpu-check` reports on every part, whatever fails, and on a machine with few packages."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from tgi_eagle.bench.gpu_check import __main__ as command
from tgi_eagle.bench.gpu_check import parts, runner
from tgi_eagle.bench.gpu_check.report import CHECKOUT, Report, Result
from tgi_eagle.bench.gpu_check.runner import Part


def script(name, code, **options):
    return Part(name, (sys.executable, "-S", "-c", code), **options)


@pytest.fixture
def check(monkeypatch, tmp_path):
    def run(planted, *arguments):
        monkeypatch.setattr(command, "all_parts", lambda scratch: planted)
        status = command.main([*arguments, "--report", str(tmp_path / "new" / "report.txt")])
        return status, (tmp_path / "new" / "report.txt").read_text()

    return run


def test_tiny_shapes_are_timed_on_a_bare_machine_after_a_part_has_failed(check, tmp_path):
    bare = (sys.executable, "-m", "tests.support.bare_machine", str(tmp_path / "pytest"))
    variables = {"PYTEST_XDIST_WORKER": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    status, report = check([script("planted", "1 / 0"), Part("tiny", bare, variables)])
    assert re.search(r"^tiny .* passed$", report, re.MULTILINE), report
    assert status == 1 and "1 passed, 1 failed, 0 not run" in report
    assert re.search(r"==== planted\nTraceback .*ZeroDivisionError", report, re.DOTALL)
    rows = re.findall(r"^ +(\d) +(\d) +[\d.]+ +\d+% .*?(a step)?$", report, re.MULTILINE)
    eagle = [("1", "0", ""), ("3", "0", ""), ("1", "3", "a step"), ("3", "3", "a step")]
    assert rows == [*eagle, ("1", "5", "a step"), *eagle, *eagle]
    assert report.count("With a DSpark draft") == 1
    assert report.count("A prompt of 32 tokens takes") == 3
    assert re.findall(r"The tower takes .* (\d+) tokens", report) == ["8", "256"]
    assert re.search(r"1 passed, \d+ deselected", report)


def test_the_status_is_zero_if_the_chosen_parts_pass(check):
    planted = [script("a", "pass", shares_gpu=True), script("b", "pass", shares_gpu=True)]
    status, report = check([*planted, script("c", "1 / 0")], "a", "b")
    assert status == 0 and "2 passed, 0 failed, 0 not run" in report
    with pytest.raises(SystemExit, match="2"):
        check(planted, "c")


def test_a_part_that_hangs_is_ended_with_its_children_and_shows_where(check, monkeypatch, tmp_path):
    started = tmp_path / "started"
    hang = f"""
import os, pathlib, subprocess, time
child = subprocess.Popen(["sleep", "600"])
def stuck():
    pathlib.Path("{started}.new").write_text(str(child.pid))
    os.rename("{started}.new", "{started}")
    time.sleep(600)
stuck()
"""
    clock = SimpleNamespace(monotonic=lambda: 300.0 * started.exists(), sleep=time.sleep)
    monkeypatch.setattr(runner, "time", clock)
    status, report = check([script("hangs", hang), script("crashes", "import os; os.abort()")])
    assert status == 1 and "ran out of time" in report and "in stuck" in report
    assert "FAILED: signal 6" in report
    with suppress(psutil.NoSuchProcess):
        child, end = psutil.Process(int(started.read_text())), time.monotonic() + 60
        while child.status() != psutil.STATUS_ZOMBIE:  # a signal takes a moment
            assert time.monotonic() < end


def test_nothing_runs_after_the_gpu_is_found_missing(check):
    status, report = check([script("gpu", "1 / 0", is_needed=True), script("later", "pass")])
    assert status == 1 and re.search(r"later +not run", report)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(capsys):
    assert not parts.main("gpu")
    assert "There is no GPU to check" in capsys.readouterr().out
    first, second, *_ = command.all_parts(CHECKOUT)
    assert (first.name, second.name, second.is_needed) == ("versions", "gpu", True)


def test_a_python_with_no_packages_still_gets_a_report(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    arguments = ["-m", "tgi_eagle.bench.gpu_check", "--report", tmp_path / "report.txt"]
    result = subprocess.run([tmp_path / "bin" / "python", *arguments], cwd=CHECKOUT)
    assert result.returncode == 1
    assert "pip install torch triton transformers" in (tmp_path / "report.txt").read_text()


def test_a_report_names_no_user_host_or_secret(monkeypatch, tmp_path):
    for name, value in {"HOME": "/home/ada", "LOGNAME": "ada", "HF_TOKEN": "hf_made_up"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("platform.node", lambda: "ada-box.example")
    output = f"{CHECKOUT}/a.py /home/ada/b /tmp/pytest-of-ada adapter ada-box.example hf_made_up"
    Report(tmp_path / "report.txt", ["part"]).add(Result("part", None, 0, output))
    last = (tmp_path / "report.txt").read_text().splitlines()[-1]
    assert last == "<checkout>/a.py ~/b /tmp/pytest-of-<user> adapter <host> <secret>"
    (result,) = runner.run_parts([script("env", "import os; print(*os.environ)")], 600)
    assert "HOME" in result.output and "HF_TOKEN" not in result.output
