"""Ranks on Gloo that shard a draft or split its samples, against one process.

Starting ranks is costly, so each test checks many cases from one start.
"""

import pytest
import torch
from safetensors.torch import load_file

from integration.support import training_ranks
from integration.support.processes import run_forked
from integration.support.training_ranks import (
    PLANS,
    STOP,
    UPDATES,
    WAYS,
    Training,
    peak_bytes,
    whole_run,
)
from tests.test_training import captured, prompts
from tgi_eagle.train.checkpoint import CheckpointFile

FAMILY = "qwen2_5_vl"


def test_two_ranks_learn_as_one_process_does_and_sharded_ones_hold_half(zoo, tmp_path, subtests):
    target = zoo.target(FAMILY)
    captured(target, prompts(tmp_path, FAMILY, count=12), tmp_path / "features")
    by_rank = compare_with_one_process(zoo, tmp_path, subtests, ranks=2)

    with subtests.test("an update's peak"):
        # Its halves of the gradients and the momentum take 4, and whole weights would take 4 more.
        assert max(results["peak"] for results in by_rank) < 8 < peak_bytes(target)

    with subtests.test("one process goes on with their stopped run"):
        seen = []
        resumed = whole_run(target, tmp_path / "stopped", progress=lambda *r: seen.append(r))
        assert seen[1][1] > 0.5
        assert resumed.loss == pytest.approx(whole_run(target, tmp_path / "whole").loss, abs=1e-3)
        drafts = [load_file(tmp_path / name / "model.safetensors") for name in ("stopped", "whole")]
        torch.testing.assert_close(*drafts, atol=2e-3, rtol=2**-6)  # bfloat16


def test_four_ranks_share_out_samples_split_them_and_shard_at_once(zoo, tmp_path, subtests):
    compare_with_one_process(zoo, tmp_path, subtests, ranks=4)


def compare_with_one_process(zoo, folder, subtests, ranks):
    """Each stops half way, and goes on from the other's checkpoint."""
    target, alone = zoo.target(FAMILY), {}
    pairs = [(case, way) for way, cases in PLANS[ranks].items() for case in cases]
    for case in dict(pairs):
        training = Training(target, case)
        losses = training.learn(0, STOP)
        CheckpointFile(folder / f"{case}.pt").save(training.trainer.state())
        alone[case] = training, losses + training.learn(STOP, UPDATES)

    ran = run_forked(zoo.folder(FAMILY), folder, program=training_ranks.__file__, ranks=ranks)
    assert ran.returncode == 0, ran.stderr
    by_rank = [torch.load(folder / f"rank-{rank}.pt") for rank in range(ranks)]

    for case, way in pairs:
        with subtests.test(case=case, way=way):
            results = [each[case, way] for each in by_rank]
            (one, losses), fresh = alone[case], Training(target, case)
            first = {name: w.clone() for name, w in fresh.trainer.state()["weights"].items()}
            is_rounded = case.endswith("bfloat16")
            tolerance = 0.2 if is_rounded else 2e-3

            for result in results:
                assert result["losses"] == pytest.approx(losses, rel=2e-3 if is_rounded else 1e-5)
            assert_same_state(results[0]["state"], one.trainer.state(), first, tolerance)
            rounded = {name: w.bfloat16() for name, w in results[0]["state"]["weights"].items()}
            torch.testing.assert_close(results[0]["draft"], rounded, atol=0, rtol=0)

            fresh.trainer.restore(CheckpointFile(folder / f"{case}-{way}.pt").load())
            fresh.learn(STOP, UPDATES)
            assert_same_state(fresh.trainer.state(), one.trainer.state(), first, tolerance)

            share = 1 / ranks if WAYS[way].fsdp else 1
            expected = {name: share * size for name, size in one.held_bytes().items()}
            for result in results:
                assert result["bytes"] == pytest.approx(expected, rel=0.03)
    return by_rank


def assert_same_state(actual, expected, first_weights, tolerance):
    """A weight is judged by how far it has moved. Moments show a gradient's scale too."""
    assert actual["weights"].keys() == expected["weights"].keys()
    pairs = {
        name: (actual["weights"][name] - first_weights[name], weight - first_weights[name])
        for name, weight in expected["weights"].items()
    }
    for ours, theirs in zip(actual["optimisers"], expected["optimisers"], strict=True):
        assert ours["param_groups"] == theirs["param_groups"]
        for index, state in theirs["state"].items():
            pairs |= {(key, index): (ours["state"][index][key], state[key]) for key in state}
    for name, (ours, theirs) in pairs.items():
        assert ours.shape == theirs.shape, name
        assert (ours - theirs).norm() <= tolerance * theirs.norm(), name
