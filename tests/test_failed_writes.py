"""A write that fails loses nothing, says why, and can be repeated."""

import resource
from contextlib import contextmanager
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tests.support.driving import random_draft
from tests.test_training import QUICK, SHORT, a_run, captured, interrupting, prompts
from tgi_eagle.cli import app
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import write_together
from tgi_eagle.drafts.checkpoint import load_draft, save_draft
from tgi_eagle.train import loop
from tgi_eagle.train.evaluator import Evaluator

ROOM_FOR_A_CONFIG = 4096
ROOM_FOR_A_DRAFT = 150_000  # a checkpoint has float32 weights, and the optimisers' states


@contextmanager
def files_of_at_most(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def failing_on(name, size=ROOM_FOR_A_CONFIG):
    message = f"{name} cannot be written: File too large; nothing was replaced"
    with pytest.raises(SetupError, match=message), files_of_at_most(size):
        yield


def contents(folder):
    paths = folder.rglob("*")
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in paths}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def llama(zoo):
    return zoo.target("llama")


@pytest.fixture(scope="module")
def features(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    return captured(zoo.target("llama"), prompts(folder, count=30), folder / "states").folder


@pytest.fixture
def eager_checkpoints(monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)


def test_the_old_draft_stays_until_the_new_one_is_written(llama, features, tmp_path):
    save_draft(random_draft(llama, "eagle1"), tmp_path)
    (tmp_path / "work").mkdir()
    before, old = contents(tmp_path), weights(tmp_path)
    with failing_on("model.safetensors"):
        a_run(llama, tmp_path).from_features(features)
    assert contents(tmp_path) == before

    a_run(llama, tmp_path).from_features(features)
    assert load_draft(tmp_path, llama).config.kind == "eagle3"
    assert [weights(folder) for folder in tmp_path.glob("previous-*")] == [old]


def test_a_run_that_fails_before_its_first_draft_leaves_the_old_one(llama, features, tmp_path):
    save_draft(random_draft(llama), tmp_path)
    old = weights(tmp_path)
    with pytest.raises(SetupError, match="lower --learning-rate"):
        a_run(llama, tmp_path, replace(QUICK, learning_rate=1e20)).from_features(features)
    assert weights(tmp_path) == old


def test_a_failed_checkpoint_leaves_the_last_one(llama, features, tmp_path, eager_checkpoints):
    a_run(llama, whole := tmp_path / "whole").from_features(features)
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        a_run(llama, out, progress=interrupting("Learning")).from_features(features)
    before = contents(out / "work")
    with failing_on(r"checkpoint-\w+.pt", ROOM_FOR_A_DRAFT):
        a_run(llama, out).from_features(features)
    assert contents(out / "work") == before != {}
    a_run(llama, out).from_features(features)
    assert weights(out) == weights(whole)


def test_a_resumed_run_keeps_a_draft_that_came_meanwhile(
    llama, features, tmp_path, eager_checkpoints, monkeypatch
):
    scores = iter(range(9, 0, -1))  # so that no later draft of the run beats its first
    monkeypatch.setattr(Evaluator, "tokens_per_step", lambda *_: next(scores))
    with pytest.raises(KeyboardInterrupt):
        a_run(llama, tmp_path, progress=interrupting("Learning")).from_features(features)
    save_draft(random_draft(llama, "eagle1"), tmp_path)
    a_run(llama, tmp_path).from_features(features)
    kinds = [load_draft(path, llama).config.kind for path in (tmp_path, tmp_path / "previous-1")]
    assert kinds == ["eagle3", "eagle1"]


@pytest.mark.parametrize(("name", "size"), [("manifest.json", 10), (r"\d+.safetensors", 4096)])
def test_a_failed_capture_goes_on_to_the_same_files(llama, tmp_path, name, size):
    data = prompts(tmp_path, count=3)
    with failing_on(name, size):
        captured(llama, data, tmp_path / "resumed")
    assert {path.name for path in (tmp_path / "resumed").iterdir()} <= {"manifest.json"}
    for folder in ("resumed", "whole"):
        files = captured(llama, data, tmp_path / folder, SHORT)
    resumed = replace(files, folder=tmp_path / "resumed")
    assert all(files[index].aux.equal(resumed[index].aux) for index in range(3))


def test_a_failed_or_killed_export_can_be_repeated(llama, tmp_path):
    save_draft(random_draft(llama), draft := tmp_path / "draft")
    out = tmp_path / "out"
    command = ["export", str(draft), "--format", "specforge", "--out", str(out)]
    with failing_on("model.safetensors"):
        CliRunner().invoke(app, command, catch_exceptions=False)
    assert not any(out.iterdir())
    (out / ".model.safetensors.partial").write_bytes(b"left by a kill")
    assert CliRunner().invoke(app, command).exit_code == 0
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]


def test_a_file_that_cannot_take_its_place_undoes_the_others(tmp_path):
    (tmp_path / "second").mkdir()
    with pytest.raises(SetupError, match="Is a directory"):
        write_together(tmp_path, {"first": b"1", "second": b"2"})
    assert [path.name for path in tmp_path.iterdir()] == ["second"]
