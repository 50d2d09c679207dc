import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tests.support.checkpoints import FAMILIES, edit_json
from tests.support.driving import random_draft
from tests.support.layouts import AUX_KEY
from tests.support.zoo import TINY_CAPTURE, TINY_TRAINING, write_prompts
from tgi_eagle.cli import app
from tgi_eagle.drafts.checkpoint import load_draft, save_draft
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.store import Dataset
from tgi_eagle.verify import verifier


def verify(zoo, tmp_path, family, *flags, draft=None, rows=6):
    data = write_prompts(tmp_path / "prompts.jsonl", family, rows)
    arguments = ["verify", "--model-id", zoo.folder(family), "--data", data, "--speculate", 4]
    arguments += ["--draft", draft or zoo.trained_draft(family), "--max-new-tokens", 30, *flags]
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_model_and_draft_pass(zoo, tmp_path, family):
    result = verify(zoo, tmp_path, family)
    assert result.exit_code == 0
    assert "6 identical, 0 rounding tie, 0 wrong" in result.stdout
    assert re.search(
        r"Text rows: [\d.]+ tokens a step; accepted at depth 1: \d+%, 2:", result.stdout
    )
    assert ("Image rows" in result.stdout) == (family != "llama")
    assert re.search(r"vocabulary covers \d+\.\d%", result.stdout)
    assert "Readings" not in result.stdout


@pytest.mark.parametrize("way", ["plain", "speculative"])
def test_a_planted_wrong_token_is_caught(zoo, tmp_path, monkeypatch, way):
    honest = verifier._answer

    def planting(engine, request):
        tokens = honest(engine, request)
        if way == "plain" or engine.limits.speculate:
            tokens[-1] = replace(tokens[-1], id=tokens[-1].id ^ 1)
        return tokens

    monkeypatch.setattr(verifier, "_answer", planting)
    result = verify(zoo, tmp_path, "llama", "--limit", 1)
    assert (result.exit_code, f"{way} wrong" in result.stdout) == (1, True)
    assert "0 identical, 0 rounding tie, 1 wrong" in result.stdout


@pytest.mark.parametrize(
    ("flags", "tie", "fault"),
    [(["--dtype", "float32"], 1e-4, 0.01), ([], 0.01, 0.1), (["--quantize", "int8"], 1, 3)],
)
def test_a_near_tie_is_not_a_fault(zoo, tmp_path, monkeypatch, flags, tie, fault):
    for shortfall, exit_code, mark in ((tie, 0, "rounding tie"), (fault, 1, "wrong")):
        monkeypatch.setattr(verifier, "_shortfalls", lambda *_, first=shortfall: [first, 0])
        result = verify(zoo, tmp_path, "llama", "--limit", 1, *flags)
        assert (result.exit_code, f"plain {mark} (token 1 is" in result.stdout) == (exit_code, True)


@pytest.mark.parametrize(
    ("flags", "name", "least", "most"),
    [
        (["--dtype", "float32"], "float32", 0, 2e-5),
        ([], "int16", 2e-5, 0.003),
        (["--quantize", "int8"], "int8", 0.003, 0.12),
    ],
)
def test_the_divergence_from_float32_is_reported(zoo, tmp_path, flags, name, least, most):
    result = verify(zoo, tmp_path, "idefics3", "--limit", 3, *flags)
    error = re.search(rf"Our {name} against its float32: rms error (\S+) in", result.stdout)[1]
    assert result.exit_code == 0 and least < float(error) < most


def test_a_planted_aux_offset_is_found(zoo, tmp_path):
    target, folder = zoo.target("llama"), tmp_path / "foreign"
    data = Dataset.survey(write_prompts(tmp_path / "train.jsonl", "llama", 100), Skips())
    run = Run(target, DraftShape(), TINY_TRAINING, tmp_path / "ours", tmp_path / "work")
    run.from_data(data, replace(TINY_CAPTURE, aux_boundaries=(1, 2, 3)))
    export_draft(load_draft(tmp_path / "ours", target), target, "speculators", folder)
    edit_json(folder / "config.json", tgi_eagle=None)
    assert "No other reading" in verify(zoo, tmp_path, "llama", draft=folder, rows=16).stdout

    edit_json(folder / "config.json", **{AUX_KEY: [0, 1, 2]})
    result = verify(zoo, tmp_path, "llama", draft=folder, rows=16)
    flags = re.search(r"Use: (.*)", result.stdout)[1].split()
    assert flags == ["--draft-override", "aux_boundaries=1,2,3"]
    assert "Use: " not in verify(zoo, tmp_path, "llama", *flags, draft=folder, rows=16).stdout


def test_a_block_draft_that_is_read_a_row_late_is_put_right(zoo, tmp_path):
    target, folder = zoo.target("llama"), tmp_path / "foreign"
    # A Markov head alone would guess this tiny model's tokens, whichever row it was given.
    draft = load_draft(zoo.trained_draft("llama", drafter="dspark", markov_rank=0), target)
    export_draft(draft, target, "speculators", folder)
    edit_json(folder / "config.json", tgi_eagle=None, sample_from_anchor=False)
    result = verify(zoo, tmp_path, "llama", draft=folder, rows=16)
    flags = re.search(r"Use: (.*)", result.stdout)[1].split()
    assert flags == ["--draft-override", "sample_from_anchor=true"]
    result = verify(zoo, tmp_path, "llama", *flags, draft=folder, rows=16)
    assert "No other reading" in result.stdout


@pytest.mark.parametrize(
    ("family", "drafter", "changes", "varied"),
    [
        ("llama", "peagle", {}, "norm_before_residual extra_input_norm"),
        (
            "gemma3_text",
            "dflash",
            {"windows": (9, None)},
            "sample_from_anchor embedding_scale causal_layers window_from_anchor block_size",
        ),
    ],
    ids=["peagle", "dflash"],
)
def test_each_kind_has_its_own_readings(
    zoo, tmp_path, monkeypatch, family, drafter, changes, varied
):
    monkeypatch.setattr(verifier, "_SHOWN_VARIANTS", 100)
    save_draft(random_draft(zoo.target(family), drafter, **changes), tmp_path / "draft")
    result = verify(zoo, tmp_path, family, "--readings", draft=tmp_path / "draft", rows=1)
    tried = set(re.findall(r"(\w+)=", result.stdout))
    assert tried == {"aux_boundaries", "rope_theta", *varied.split()}
