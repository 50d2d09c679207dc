"""Flags of `train` that cannot be honoured are refused before any work."""

import pytest
from typer.testing import CliRunner

from tests.support.driving import random_draft
from tgi_eagle.cli import app
from tgi_eagle.drafts.checkpoint import save_draft


def refusal(model, out, flags):
    result = CliRunner().invoke(app, ["train", f"--model-id={model}", f"--out={out}", *flags])
    assert result.exit_code == 1
    return str(result.exception)


@pytest.mark.parametrize(
    ("processes", "flags", "message"),
    [
        (1, "--fsdp", "--fsdp needs at least 2 processes, not 1; start that many with torchrun"),
        (2, "--fsdp --num-shard 2", "--fsdp with --num-shard 2 needs at least 4 processes, not 2"),
        (1, "--context-parallel-size 2", "size 2 needs a multiple of 2 processes, not 1"),
        (4, "--context-parallel-size 3", "size 3 needs a multiple of 3 processes, not 4"),
        (6, "--context-parallel-size 2 --num-shard 2", "--num-shard 2 needs a multiple of 4"),
    ],
)
def test_too_few_ranks_are_refused_before_the_model_loads(
    tmp_path, monkeypatch, processes, flags, message
):
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    assert message in refusal(tmp_path, tmp_path / "out", flags.split())


@pytest.mark.parametrize(
    ("drafter", "flag", "value"),
    [
        ("dflash", "--unroll-steps", "5"),
        ("peagle", "--unroll-steps", "5"),
        ("dspark", "--mix-hidden-states", "0.5"),
        ("medusa", "--mix-hidden-states", "0.5"),
        ("eagle3", "--anchors", "9"),
        ("medusa", "--anchors", "9"),
    ],
)
def test_a_flag_of_another_kind_of_draft_is_refused(zoo, tmp_path, drafter, flag, value):
    out, init = tmp_path / "out", tmp_path / "init"
    new = refusal(tmp_path, out, ["--drafter", drafter, flag, value])
    assert new == f"{flag} does not apply to --drafter {drafter}"

    save_draft(random_draft(zoo.target("llama"), drafter), init)
    warm = refusal(zoo.folder("llama"), out, [f"--init={init}", "--starter-rows=1", flag, value])
    assert warm == f"{flag} does not apply to --init {init}, a draft of kind {drafter}"
    assert not (out / "work").exists()


def test_the_heads_of_a_medusa_draft_to_start_from_cannot_be_changed(zoo, tmp_path):
    init = tmp_path / "init"
    save_draft(random_draft(zoo.target("llama"), "medusa"), init)
    flags = [f"--init={init}", "--starter-rows=1", "--unroll-steps=5"]
    message = refusal(zoo.folder("llama"), tmp_path / "out", flags)
    assert message == f"--unroll-steps does not apply to --init {init}, a draft of kind medusa"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--block-size 4", "--block-size does not apply to --drafter eagle3"),
        ("--anchors 512", "--anchors does not apply to --drafter eagle3"),
        ("--drafter dspark --unroll-steps 3", "--unroll-steps does not apply to --drafter dspark"),
        ("--drafter dflash --no-mrope", "--no-mrope does not apply to --drafter dflash"),
        ("--drafter dflash --block-size 1", "--block-size must be 2 or more for dflash"),
    ],
)
def test_a_flag_is_refused_as_it_was_given_even_with_its_default(tmp_path, flags, message):
    assert message in refusal(tmp_path, tmp_path / "out", flags.split())


def test_a_draft_to_start_from_keeps_its_kind(zoo, tmp_path):
    init = tmp_path / "init"
    save_draft(random_draft(zoo.target("llama"), "dspark"), init)
    flags = [f"--init={init}", "--starter-rows=1", "--drafter=eagle3"]
    message = refusal(zoo.folder("llama"), tmp_path / "out", flags)
    assert message == f"--drafter does not apply to --init {init}, a draft of kind dspark"
