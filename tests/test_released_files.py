"""What users stored with a release opens whole. Never write these fixtures again to pass."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.fixtures.write_release import CAPTURE, SHAPE, TRAINING, Anchored
from tests.support.driving import answer, assert_same_answer, make_engine, make_request
from tgi_eagle.bench.report import write_json
from tgi_eagle.bench.results import Case, Result, Timed
from tgi_eagle.core.group import SINGLE_PROCESS
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import open_target
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.train.corpus import FeatureFiles
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import no_progress
from tgi_eagle.train.store import Dataset, capture_into

RELEASE = Path(__file__).parent / "fixtures" / "0.1.0"
FEATURES = Path("work/features-646d6a3256cfe9dc")


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "stored"))
    return open_target(ModelOptions("model", backend="cpu"))


@pytest.fixture
def data(target):
    return Dataset.survey(Path("rows.jsonl"), Skips(strict=True))


def test_a_draft_loads_and_speculates(target):
    draft, stored = load_draft(Path("draft"), target), load_file("draft/model.safetensors")
    torch.testing.assert_close(draft.tensors | {"d2t": draft.offsets()}, stored, atol=0, rtol=0)
    settings = json.loads(Path("draft/config.json").read_text())
    del settings["format"], settings["format_version"]
    assert draft.config.model_dump(mode="json", include=set(settings)) == settings
    assert draft.config.target_fingerprint == target.fingerprint

    engine = make_engine(target, create_drafter(draft, target), speculate=6)
    request = make_request(target, ["Héllo"])
    drafted = answer(engine, request)
    assert_same_answer(drafted, answer(make_engine(target), request))
    assert drafted.stats.accepted and not engine.head.failures


def test_features_load_and_their_capture_goes_on(target, data):
    files = FeatureFiles.find(FEATURES, target)
    assert len(files.names) == 4
    for index, path in enumerate(sorted(FEATURES.glob("*.safetensors"))):
        stored = load_file(path)
        loaded = {name: getattr(files[index], name) for name in stored}
        torch.testing.assert_close(loaded, stored, atol=0, rtol=0)

    last = files[3]
    path.unlink()
    capture_into(FEATURES, target, data, CAPTURE, SINGLE_PROCESS, no_progress)
    assert files[3].subject == last.subject
    torch.testing.assert_close(load_file(path), stored, atol=1e-3, rtol=2**-6)  # bfloat16


def test_a_stopped_run_finds_its_features_and_checkpoint_by_their_hashes(target, data, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # its draft was trained in float32
    seen = []
    run = Run(
        target, SHAPE, TRAINING, Anchored("out"), Path("work"), progress=lambda *r: seen.append(r)
    )
    run.from_data(data, CAPTURE)
    assert seen[0][0] == "Preparing"
    assert all(phase == "Learning" and done > 0.6 for phase, done, _ in seen[1:])
    assert list(Path("work").iterdir()) == [FEATURES]
    resumed, whole = (load_file(f"{name}/model.safetensors") for name in ("out", "draft"))
    torch.testing.assert_close(resumed, whole, atol=2e-3, rtol=2**-6)


def test_a_stopped_warm_start_from_features_resumes(target):
    FEATURES.rename("features")
    seen, start, work = [], load_draft(Path("draft"), target), Path("warm-work")
    run = Run(target, start, TRAINING, Anchored("out"), work, progress=lambda *r: seen.append(r))
    run.from_features(Anchored("features"))
    assert seen[1][1] > 0.6
    assert not any(work.iterdir())


def test_bench_json_keeps_every_field_and_its_meaning(tmp_path):
    stored = json.loads((RELEASE / "bench.json").read_text())
    (case,) = stored.pop("cases")
    results = []
    for name, figures in case["results"].items():
        step = {part: time / 1e3 for part, time in figures["step_milliseconds"].items()}
        totals = Counter(
            decoding_steps=1,
            decoding_seconds=sum(step.values()),
            drafting_seconds=step["draft"],
            verifying_seconds=step["verify"],
        )
        groups = [[Timed(**each)] for each in figures["answers"]]
        results.append(Result(name, groups, totals, figures["peak_memory_bytes"]))
    setting = {name: value for name, value in stored.items() if name != "format_version"}
    write_json(tmp_path / "bench.json", setting, [Case(case["streams"], case["context"], results)])
    assert_holds(json.loads((tmp_path / "bench.json").read_text()), stored | {"cases": [case]})


def assert_holds(written, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert_holds(written[name], value)
    elif isinstance(stored, list):
        for pair in zip(written, stored, strict=True):
            assert_holds(*pair)
    else:
        assert written == pytest.approx(stored)
