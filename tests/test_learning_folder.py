"""Verdicts on candidates, and what the folder of `--learn` holds through any failure."""

import errno
import logging
import shutil
import sys
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from tests.support.driving import random_draft
from tests.support.learning import learning_shard
from tgi_eagle import cli
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import LOOKUP, NO_DRAFT, ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft, save_draft
from tgi_eagle.drafts.files import hash_draft
from tgi_eagle.learn.folder import LearningFolder, Record
from tgi_eagle.learn.origin import choose_start, origin_of
from tgi_eagle.learn.promotion import Promoter
from tgi_eagle.learn.speed import Score
from tgi_eagle.speculate.costs import PassCosts

SLOW, FAST = Score(1.2, 1.1), Score(2.0, 1.6)


@pytest.fixture
def llama(zoo):
    return zoo.target("llama")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "learnt").mkdir()
    return LearningFolder(tmp_path / "learnt")


@pytest.fixture
def options(zoo, folder):
    return ModelOptions(
        str(zoo.folder("llama")), backend="cpu", speculate=3, learn=str(folder.path)
    )


@pytest.fixture
def shard(options, caplog):
    caplog.set_level(logging.INFO, "tgi_eagle.learn")
    with learning_shard(options) as shard:
        yield shard


@pytest.fixture
def promoter(shard, folder):
    return Promoter(shard.engine, shard.swap, shard.loop.submit, folder, "learnt")


def scaled(draft, factor):
    return replace(draft, tensors={name: factor * t for name, t in draft.tensors.items()})


def offer(folder, draft, score=FAST, rival=SLOW, origin="origin"):
    record = Record(origin=origin, learnt_tokens=1000, score=score, rival_score=rival)
    return folder.write_candidate(draft, record)


@pytest.mark.parametrize("score", [SLOW, Score(3.0, 1.5), Score(2.0, 1.62)])
def test_a_candidate_that_is_not_clearly_faster_is_not_promoted(
    llama, shard, folder, promoter, caplog, score
):
    good = offer(folder, random_draft(llama))
    promoter.consider_candidate()
    offer(folder, scaled(random_draft(llama), 2), score, rival=FAST)
    promoter.consider_candidate()
    assert (promoter.candidates, promoter.promotions) == (2, 1)
    assert shard.engine.statistics.draft_swaps == 1
    assert hash_draft(folder.path) == good == folder.record().files
    assert not folder.candidate.exists()
    assert caplog.messages[-1].endswith("has τ 2.00 (1.60x plain decoding): not promoted")


@pytest.mark.parametrize(("drafting_seconds", "promotions"), [(12.0, 1), (2.0, 0)])
def test_a_draft_that_cannot_be_replayed_is_judged_by_its_live_cost(
    llama, shard, folder, promoter, drafting_seconds, promotions
):
    live = shard.engine.statistics
    live.text_trees.by_nodes, live.text_trees.by_accepted = Counter({3: 500}), Counter({2: 500})
    live.drafting_seconds, live.verifying_seconds = drafting_seconds, 10.0
    offer(folder, random_draft(llama), FAST, rival=None)  # with τ 2, against 3
    promoter.consider_candidate()
    assert (promoter.candidates, promoter.promotions) == (1, promotions)


@pytest.mark.parametrize("damage", ["flipped bit", "truncated", "no record", "not finite"])
def test_a_damaged_candidate_is_refused_and_removed(llama, shard, folder, promoter, caplog, damage):
    offer(folder, scaled(random_draft(llama), torch.nan if damage == "not finite" else 1))
    weights = folder.candidate / "model.safetensors"
    content = weights.read_bytes()
    if damage == "flipped bit":
        weights.write_bytes(content[:-5000] + bytes([content[-5000] ^ 1]) + content[-4999:])
    elif damage == "truncated":
        weights.write_bytes(content[:1000])
    elif damage == "no record":
        (folder.candidate / "learnt.json").unlink()
    promoter.consider_candidate()
    assert "Refused and removed a candidate" in caplog.text
    assert shard.engine.draft_name == LOOKUP
    assert not folder.candidate.exists()
    assert not folder.has_draft


class Killed(BaseException):
    pass


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("before", ["nothing", "learnt", "the user's"])
def test_a_promotion_that_stops_at_any_rename_loses_no_draft(
    llama, options, folder, monkeypatch, before, failure
):
    def stopping(rename, calls, last):
        def renamed(path, destination):
            if next(calls) == last:
                raise failure
            return rename(path, destination)

        return renamed

    for last in count():
        shutil.rmtree(folder.path)
        if before == "learnt":
            offer(folder, random_draft(llama))
            folder.promote_candidate()
        elif before == "the user's":
            save_draft(random_draft(llama, intermediate_size=32), folder.path)
        old, new = hash_draft(folder.path), offer(folder, scaled(random_draft(llama), 2))
        with monkeypatch.context() as patch:
            calls = count()
            patch.setattr(Path, "rename", stopping(Path.rename, calls, last))
            patch.setattr(Path, "replace", stopping(Path.replace, calls, last))
            try:
                folder.promote_candidate()
            except type(failure):
                pass
            else:
                break
        if before != "the user's" and folder.has_draft:  # even without a restart
            assert hash_draft(folder.path) in (old, new)
        start = choose_start(options, folder)
        found = hash_draft(folder.path)
        assert found in (old, new)
        assert (start.record is not None) == (found == new or before == "learnt")
        if before == "the user's" and found == new:
            assert hash_draft(folder.path / "previous-1") == old
    assert last >= 4
    assert folder.record().files == new
    assert [p.name for p in folder.path.glob("previous-*")] == ["previous-1"] * ("user" in before)
    load_draft(folder.path, llama)


def test_the_learnt_draft_serves_unless_the_named_one_has_changed(llama, options, folder, tmp_path):
    save_draft(random_draft(llama), tmp_path / "own")
    named = replace(options, draft=str(tmp_path / "own"), draft_override=["rope_theta=7"])
    assert choose_start(named, folder).options == named
    offer(folder, random_draft(llama, rope_theta=7), origin=origin_of(named))
    folder.promote_candidate()

    for given in (named, options, replace(options, draft=options.learn)):
        start = choose_start(given, folder)
        assert (start.options.draft, start.options.draft_override) == (options.learn, ())
        assert start.origin == origin_of(named)
    overridden = choose_start(replace(named, draft=None), folder)
    assert overridden.record and overridden.options.draft_override == named.draft_override
    for given in (replace(named, draft_override=()), replace(options, draft=LOOKUP)):
        assert choose_start(given, folder).options == given
    save_draft(scaled(random_draft(llama), 2), tmp_path / "own")
    assert choose_start(named, folder) == (named, origin_of(named), None)

    superseded = hash_draft(folder.path)
    offer(folder, random_draft(llama), origin=origin_of(named))
    folder.promote_candidate()
    assert hash_draft(folder.path / "previous-1") == superseded


def test_a_draft_that_the_user_put_in_the_folder_is_the_starting_point(llama, options, folder):
    offer(folder, random_draft(llama))
    folder.promote_candidate()
    save_draft(scaled(random_draft(llama), 2), folder.path)
    start = choose_start(options, folder)
    assert (start.options.draft, start.record) == (options.learn, None)


@pytest.mark.parametrize("changes", [{"draft": NO_DRAFT, "speculate": None}, {"speculate": 0}])
def test_learning_without_speculation_is_refused(options, folder, changes):
    with pytest.raises(SetupError, match="--learn makes a draft"):
        choose_start(replace(options, **changes), folder)


def test_a_folder_of_another_model_is_refused_by_name(llama, options, folder):
    other = random_draft(llama, target_model_id="some/other", target_fingerprint="0" * 32)
    save_draft(other, folder.path)
    with pytest.raises(SetupError, match="holds a draft for some/other"), learning_shard(options):
        pass
    with pytest.raises(SetupError, match="holds a model"):
        choose_start(options, LearningFolder(Path(options.model_id)))
    assert not folder.traffic.exists()


@pytest.mark.parametrize(("is_auto", "promotions"), [(True, 0), (False, 1)])
def test_self_is_not_judged_by_the_steps_in_which_it_backed_off(
    llama, options, folder, is_auto, promotions
):
    with learning_shard(replace(options, draft="self", speculate=None if is_auto else 3)) as shard:
        promoter = Promoter(shard.engine, shard.swap, shard.loop.submit, folder, "learnt")
        shard.engine.head.drafter.costs = PassCosts({1: 0.2, 16: 0.4}, {1: 1.0, 16: 1.2})
        live = shard.engine.statistics
        live.text_trees.by_nodes, live.text_trees.by_accepted = Counter({0: 500}), Counter({0: 500})
        live.verifying_seconds = 10.0
        offer(folder, random_draft(llama), rival=None)
        promoter.consider_candidate()
    assert (promoter.candidates, promoter.promotions) == (1, promotions)


def test_train_keeps_out_of_the_folder_and_an_export_stays_private(
    zoo, llama, folder, promoter, tmp_path, monkeypatch
):
    offer(folder, random_draft(llama))
    promoter.consider_candidate()
    for name in ("keep_large_blocks", "configure_logging"):
        monkeypatch.setattr(sys.modules["tgi_eagle.cli.train"], name, lambda **_: None)
    monkeypatch.setattr(sys.modules["tgi_eagle.cli.export"], "configure_logging", lambda **_: None)

    def run(*arguments):
        arguments += ("--model-id", str(zoo.folder("llama")))
        return CliRunner().invoke(cli.app, arguments, env={"HOME": str(tmp_path)}).exception

    assert "a server is learning" in str(run("train", "--out=~/learnt"))
    assert run("export", "~/learnt", "--format=specforge", "--out=~/exported") is None
    assert (tmp_path / "exported/model.safetensors").stat().st_mode & 0o777 == 0o600
