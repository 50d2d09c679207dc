"""A shard and its learner's process."""

import logging
import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest

from tests.support.driving import random_draft
from tests.support.learning import learning_shard, wait_until
from tgi_eagle.core.options import LOOKUP, ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft, save_draft
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.learn import process
from tgi_eagle.learn.folder import LearningFolder
from tgi_eagle.learn.memory import CONTEXT_BYTES, reserved_bytes

TRAFFIC, NEW = range(100, 200), range(12)


@pytest.fixture
def options(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("TGI_EAGLE_LEARNER_PRIORITY", "normal")  # or other tests would starve it
    monkeypatch.setattr(process, "QUIET_SECONDS", 0.01)
    model, folder = str(zoo.folder("llama")), str(tmp_path / "learnt")
    return ModelOptions(model, backend="cpu", speculate=7, learn=folder)


def test_a_draft_is_learnt_through_a_pause_and_a_kill_and_serves_after_a_restart(
    options, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "tgi_eagle")
    with learning_shard(options) as shard:
        learning = shard.learning
        answers, by_lookup = shard.serve(NEW, store=False)
        shard.serve(TRAFFIC)
        shard.start()

        wait_until(lambda: learning.status().state == "training")
        first = psutil.Process(learning.learner_pid)
        learning.on_activity(True)
        wait_until(lambda: first.status() == psutil.STATUS_STOPPED)
        assert learning.status().state == "paused"
        learning.on_activity(False)
        wait_until(LearningFolder(tmp_path / "learnt").checkpoint.exists)
        first.kill()
        wait_until(lambda: "The learner has ended (Killed" in caplog.text)
        assert shard.serve(NEW, store=False)[0] == answers

        wait_until(lambda: (s := learning.status()).candidates > 1 and s.state == "waiting")
        second, status = psutil.Process(learning.learner_pid), learning.status()
        again, by_draft = shard.serve(NEW, store=False)
        assert again == answers
        assert by_draft > max(1.8, 1.2 * by_lookup)
        assert status.held_out_tokens_per_step == pytest.approx(by_draft, rel=0.25)
        assert 0.7 * status.stored_tokens < status.learnt_tokens < status.stored_tokens
        assert shard.engine.statistics.draft_swaps == status.promotions > 0
        assert caplog.text.count("A candidate learnt from") == status.candidates
        assert f"stores users' prompts and answers in {tmp_path}/learnt/traffic" in caplog.text
    assert not second.is_running()
    for path in [tmp_path / "learnt", *(tmp_path / "learnt").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path

    with learning_shard(options) as shard:
        assert shard.serve(NEW, store=False) == (answers, by_draft)
        target = shard.engine.target
        export_draft(load_draft(tmp_path / "learnt", target), target, "speculators", tmp_path / "x")


def test_a_stopped_learner_of_the_lowest_priority_ends_with_its_shard():
    script = """
import sys
from tgi_eagle.learn.process import LearnerProcess
learner = LearnerProcess(is_gpu=False)
learner.on_activity(True)
with learner.running():
    print(learner.pid, flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as shard:
        learner = psutil.Process(int(shard.stdout.readline()))
        wait_until(lambda: learner.status() == psutil.STATUS_STOPPED)
        if sys.platform == "linux":
            assert os.sched_getscheduler(learner.pid) == os.SCHED_IDLE
        assert learner.nice() == 19
        shard.send_signal(signal.SIGKILL)

    def has_ended():
        try:
            return learner.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_the_users_new_draft_becomes_what_the_learner_starts_from(
    options, zoo, tmp_path, monkeypatch
):
    jobs = []
    old, new = (random_draft(zoo.target("llama"), rope_theta=theta) for theta in (50.0, 60.0))
    save_draft(old, tmp_path / "own")
    with learning_shard(options, draft=str(tmp_path / "own")) as shard:
        make_job = shard.learning._job
        monkeypatch.setattr(shard.learning, "_job", lambda t: jobs.append(make_job(t)) or jobs[-1])
        shard.learning.on_activity(True)  # so that no learner gets as far as importing torch
        shard.start()
        wait_until(lambda: jobs)
        save_draft(new, tmp_path / "own")
        shard.swap(new, "own")
        shard.learning.on_swap(new)
        wait_until(lambda: len(jobs) == 2)
    first, second = (job.incumbent for job in jobs)
    assert (first.draft.config, second.draft.config) == (old.config, new.config)
    assert first.origin != second.origin


@pytest.mark.gpu
def test_a_draft_is_learnt_on_a_gpu_within_its_memory(options, caplog):
    with learning_shard(options, backend="cuda", draft=LOOKUP, cuda_graphs=(1, 16)) as shard:
        learning = shard.learning
        assert reserved_bytes(options, shard.engine.target) > CONTEXT_BYTES
        shard.serve(TRAFFIC)
        shard.start()
        wait_until(lambda: learning.status().state in ("training", "stopped"))
        learning.on_activity(True)
        assert psutil.Process(learning.learner_pid).status() != psutil.STATUS_STOPPED
        learning.on_activity(False)
        wait_until(lambda: learning.status().state != "training")
        assert "The learner" not in caplog.text
        assert learning.status().promotions > 0
        assert shard.serve(NEW, store=False)[1] > 1.5
