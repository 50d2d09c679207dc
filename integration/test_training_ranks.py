"""Ranks on Gloo that shard a draft or split its samples, against one process."""

from functools import cache

import pytest
import torch

from integration.support import training_ranks
from integration.support.processes import run_forked
from integration.support.training_ranks import CASES, STOP, UPDATES, Training
from tgi_eagle.train.checkpoint import CheckpointFile

FAMILY = "qwen2_5_vl"
# With four ranks, two pairs share out the samples, and each pair splits its own.
WAYS = {2: ("data-parallel", "fsdp", "context"), 4: ("both",)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def alone(zoo, folder):
    results = {}
    for case in CASES:
        training = Training(zoo.target(FAMILY), case)
        losses = training.learn(0, STOP)
        CheckpointFile(folder / f"{case}.pt").save(training.trainer.state())
        losses += training.learn(STOP, UPDATES)
        results[case] = training, losses
    return results


@pytest.fixture(scope="module")
def together(zoo, folder, alone):
    @cache
    def by_rank(ranks):
        arguments = (zoo.folder(FAMILY), folder, *WAYS[ranks])
        result = run_forked(*arguments, program=training_ranks.__file__, ranks=ranks)
        assert result.returncode == 0, result.stderr
        return [torch.load(folder / f"rank-{rank}.pt") for rank in range(ranks)]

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


# One test for each set of processes, which several of pytest's workers would each start.
@pytest.mark.parametrize("ranks", WAYS)
def test_ranks_learn_as_one_process_does_and_either_resumes_the_other(
    zoo, folder, alone, together, subtests, ranks
):
    for case, way in together(ranks)[0]:
        with subtests.test(case=case, way=way):
            results = [each[case, way] for each in together(ranks)]
            (one, losses), fresh = alone[case], Training(zoo.target(FAMILY), case)
            first = {name: w.clone() for name, w in fresh.trainer.state()["weights"].items()}
            is_rounded = case.endswith("bfloat16")
            tolerance = 0.2 if is_rounded else 2e-3

            # The ranks made the first updates themselves, and the rest from one's checkpoint.
            for result in results:
                assert result["losses"] == pytest.approx(losses, rel=2e-3 if is_rounded else 1e-5)
            assert_same_state(results[0]["state"], one.trainer.state(), first, tolerance)
            rounded = {name: w.bfloat16() for name, w in results[0]["state"]["weights"].items()}
            torch.testing.assert_close(results[0]["draft"], rounded, atol=0, rtol=0)

            fresh.trainer.restore(CheckpointFile(folder / f"{case}-{way}.pt").load())
            fresh.learn(STOP, UPDATES)
            assert_same_state(fresh.trainer.state(), one.trainer.state(), first, tolerance)

            share = 1 / ranks if training_ranks.WAYS[way].fsdp else 1
            expected = {name: share * size for name, size in one.held_bytes().items()}
            for result in results:
                assert result["bytes"] == pytest.approx(expected, rel=0.03)
