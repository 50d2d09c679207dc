import json
import re

import pytest
from typer.testing import CliRunner

from tests.support.checkpoints import FAMILIES, edit_json
from tests.support.layouts import AUX_KEY
from tests.support.zoo import write_prompts
from tgi_eagle.cli import app, verify_run
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.shims.baseline import Baseline


def verify(zoo, tmp_path, family, *flags, draft=None):
    data = write_prompts(tmp_path / "prompts.jsonl", family, 6)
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
    honest = verify_run._answer

    def planting(engine, request):
        tokens = honest(engine, request)
        if way == "plain" or engine.limits.speculate:
            tokens[-1] ^= 1
        return tokens

    monkeypatch.setattr(verify_run, "_answer", planting)
    result = verify(zoo, tmp_path, "llama", "--limit", 1)
    assert (result.exit_code, f"{way} wrong" in result.stdout) == (1, True)
    assert "0 identical, 0 rounding tie, 1 wrong" in result.stdout


def test_a_near_tie_is_not_a_fault(zoo, tmp_path, monkeypatch):
    honest = Baseline.shortfalls
    monkeypatch.setattr(Baseline, "shortfalls", lambda *given: [1e-4, *honest(*given)[1:]])
    result = verify(zoo, tmp_path, "llama", "--limit", 1)
    assert (result.exit_code, "plain rounding tie (token 1 is" in result.stdout) == (0, True)


def test_a_planted_aux_offset_is_found(zoo, tmp_path):
    target, folder = zoo.target("llama"), tmp_path / "foreign"
    export_draft(load_draft(zoo.trained_draft("llama"), target), target, "speculators", folder)
    assert json.loads((folder / "config.json").read_text())[AUX_KEY] == [0, 2, 4]
    edit_json(folder / "config.json", tgi_eagle=None)
    assert "Use: --draft-override aux" not in verify(zoo, tmp_path, "llama", draft=folder).stdout

    edit_json(folder / "config.json", **{AUX_KEY: [0, 2, 3]})
    result = verify(zoo, tmp_path, "llama", draft=folder)
    assert re.search(r"tokens a step:\n  [\d.]+  aux_boundaries=0,2,4", result.stdout)
    flags = re.search(r"Use: (.*)", result.stdout)[1].split()
    assert flags[:2] == ["--draft-override", "aux_boundaries=0,2,4"]
    assert "Use: " not in verify(zoo, tmp_path, "llama", *flags, draft=folder).stdout
