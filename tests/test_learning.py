"""A shard and its learner's process."""

import logging
import os
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support.driving import random_draft
from tests.support.learning import QUICK, learning_shard, wait_until
from tgi_eagle.core.options import LOOKUP, ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft, save_draft
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.learn import process
from tgi_eagle.learn.duty_cycle import DutyCycle
from tgi_eagle.learn.folder import LearningFolder
from tgi_eagle.learn.learner import Learner
from tgi_eagle.learn.memory import CONTEXT_BYTES, reserved_bytes
from tgi_eagle.learn.service import Learning
from tgi_eagle.train.initial_weights import blank_draft
from tgi_eagle.train.settings import DISK_BYTES_PER_WEIGHT, DraftShape, TrainSettings
from tgi_eagle.train.start import draft_config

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


def test_a_served_block_draft_is_learnt_from_and_so_again_after_a_restart(
    options, zoo, tmp_path, monkeypatch, caplog
):
    """Its learner runs in this process. It has more aux layers than usual, and the outermost."""
    caplog.set_level(logging.INFO, "tgi_eagle")
    target, layers = zoo.target("llama"), (0, 1, 2, 3, 4)
    config = draft_config(target, DraftShape("dspark", 200, block_size=3), layers, 3)
    save_draft(blank_draft(config, torch.arange(200), target, TrainSettings()), tmp_path / "own")
    options = replace(options, draft=str(tmp_path / "own"))
    schedule = replace(QUICK, epochs=2, least_updates=24)
    monkeypatch.setattr(Learning, "_supervise", lambda self, target: None)

    def run_round(shard):
        promoter = shard.learning._promoter
        channel = SimpleNamespace(
            send=lambda message: promoter.consider_candidate(),
            recv=lambda: promoter.incumbent.files,
        )
        job = shard.learning._job(shard.engine.target)
        learner = Learner(job, target, channel, DutyCycle())
        assert learner.run_round()
        return learner._rounds.progress.rounds

    with learning_shard(options, schedule) as shard:
        answers, untrained = shard.serve(NEW, store=False)
        shard.serve(range(100, 150))
        shard.start()
        assert run_round(shard) == 1
        status = shard.learning.status()
        again, learnt = shard.serve(NEW, store=False)
        assert again == answers and learnt > untrained + 0.3 and status.promotions == 1
    assert load_draft(tmp_path / "learnt", target).config.aux_layer_ids == layers

    with learning_shard(options, replace(schedule, epochs=1, least_updates=4)) as shard:
        assert shard.serve(NEW, store=False) == (answers, learnt)
        assert shard.learning.status().stored_tokens == status.stored_tokens
        shard.serve(range(150, 172))
        shard.start()
        assert run_round(shard) == 2  # it has resumed
        assert shard.learning._promoter.incumbent.draft.config.kind == "dspark"
    assert caplog.text.count("Learning goes on from the dspark draft that serves") == 2


@pytest.mark.parametrize(
    ("old", "new", "obstacle"),
    [
        ({}, {"rope_theta": 60.0}, None),
        ({"drafter": "peagle"}, {"drafter": "dspark"}, None),
        ({"drafter": "dspark"}, {"drafter": "eagle1"}, "it is of kind eagle1"),
        ({"drafter": "dflash", "aux_boundaries": (1, 3)}, {}, "it reads other aux layers"),
        ({}, {"drafter": "dflash", "windows": (None,) * 5}, "that takes more GPU memory"),
    ],
    ids=str,
)
def test_the_users_new_draft_becomes_what_the_learner_starts_from(
    options, zoo, tmp_path, monkeypatch, caplog, old, new, obstacle
):
    jobs, target = [], zoo.target("llama")
    old, new = random_draft(target, **old), random_draft(target, **new)
    save_draft(old, tmp_path / "own")
    with learning_shard(options, draft=str(tmp_path / "own")) as shard:
        with monkeypatch.context() as patch:
            patch.setattr(type(target.backend), "is_async", True)
            shard.learning._gpu_bytes = reserved_bytes(options, target, old)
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
    assert first.draft.config == old.config and first.origin != second.origin
    assert jobs[1].aux_layer_ids == old.config.aux_layer_ids
    if obstacle:
        assert second.draft is None and obstacle in caplog.text
    else:
        assert second.draft.config == new.config


def test_the_disk_keeps_room_for_a_draft_of_many_layers(options, zoo, tmp_path):
    draft = random_draft(zoo.target("llama"), "dflash", windows=(None,) * 5)
    save_draft(draft, tmp_path / "own")
    spare = []
    for name in (None, str(tmp_path / "own")):
        with learning_shard(options, draft=name) as shard:
            spare.append(shard.learning._store.spare_bytes)
    weights = sum(tensor.numel() for tensor in draft.tensors.values())
    assert spare[1] - spare[0] > DISK_BYTES_PER_WEIGHT * weights / 2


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
