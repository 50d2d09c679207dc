"""A rank that trains many tiny drafts in many ways, and saves how each went.

Its arguments are the target's folder, a folder for the results, and the ways. That folder has a
checkpoint `CASE.pt` for each case, from one process that stopped after `STOP` updates.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from tests.support.driving import random_draft
from tests.support.random_features import random_features
from tgi_eagle.core.group import SINGLE_PROCESS
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.ranks import load_leader_target
from tgi_eagle.train import objective
from tgi_eagle.train.checkpoint import CheckpointFile
from tgi_eagle.train.mixed_precision import fast_products
from tgi_eagle.train.settings import DATA_PARALLEL, Parallelism, TrainSettings
from tgi_eagle.train.trainer import Trainer

TWO_LAYERS = {"windows": (None, 24)}
# The draft, and how it learns.
CASES = {
    "eagle3": (
        {"drafter": "eagle3", "image_rows": "vision", "parallel_heads": 1, **TWO_LAYERS},
        {"mix_hidden_states": 0.5},
    ),
    "eagle1": ({"drafter": "eagle1", "biases": ("fc", "qkv")}, {"loss": "acceptance"}),
    "peagle": ({"drafter": "peagle"}, {"anchors": 5}),
    "dflash": ({"drafter": "dflash"}, {}),
    "dspark": ({"drafter": "dspark", **TWO_LAYERS}, {"anchors": 9, "train_head": True}),
    "medusa": ({"drafter": "medusa"}, {}),
    "eagle3-bfloat16": ({"drafter": "eagle3"}, {"mixed_precision": True}),
    "dspark-bfloat16": ({"drafter": "dspark"}, {"mixed_precision": True}),
}
WAYS = {
    "data-parallel": DATA_PARALLEL,
    "fsdp": Parallelism(fsdp=True),
    "context": Parallelism(context_parallel_size=2),
    "both": Parallelism(fsdp=True, context_parallel_size=2),
}
UPDATES, STOP = 4, 2


def batches(target):
    """Ranks take turns at 16 rows. A batch of one sample leaves a data parallel rank without."""
    return [
        [
            random_features(target, 70, [range(28, 40), range(47, 70)], range(10, 24), seed=1),
            random_features(target, 30, [range(9, 30)], seed=2),
            random_features(target, 21, [range(1, 21)], seed=3),
        ],
        [random_features(target, 12, [range(4, 12)], seed=4)],  # the second rank has no row
        [random_features(target, 30, [range(20, 30)], seed=5)],  # the first has no answer's
        [random_features(target, 40, [range(5, 40)], range(1, 4), seed) for seed in (6, 7)],
    ]


class Training:
    def __init__(self, target, case, world=SINGLE_PROCESS, parallelism=DATA_PARALLEL):
        shape, changes = CASES[case]
        self._settings = replace(TrainSettings(mixed_precision=False), **changes)
        draft = random_draft(target, **shape)
        self.trainer = Trainer(draft, target, self._settings, world, parallelism)
        self._batches = batches(target)

    def learn(self, start, stop):
        losses = []
        for update, batch in list(enumerate(self._batches))[start:stop]:
            lengths = [len(sample.answer_positions) for sample in batch]
            own = [batch[index] for index in self.trainer.own_samples(lengths)]
            with fast_products(self._settings, torch.device("cpu")):
                losses.append(self.trainer.learn(own, sum(lengths), 1e-3, update))
        return losses

    def held_bytes(self):
        """Of the memory behind this rank's weights, and behind its optimisers' states."""
        states = [item for each in self.trainer._optimisers for item in each.state.items()]
        return {
            "weights": _bytes(weight for weight, _ in states),
            "optimisers": _bytes(value for _, state in states for value in state.values()),
        }


def _bytes(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def main(model, folder, *ways):
    folder = Path(folder)
    objective._PIECE_ELEMENTS["cpu"] = 1024  # so that the ranks have unequal numbers of pieces
    with load_leader_target(ModelOptions(model, backend="cpu", dtype="bfloat16")) as loaded:
        target, world = loaded
        results = {}
        for way in ways:
            for case in CASES:
                training = Training(target, case, world, WAYS[way])
                losses = training.learn(0, STOP)
                stopped = training.trainer.state()
                if world.rank == 0:
                    CheckpointFile(folder / f"{case}-{way}.pt").save(stopped)
                training.learn(STOP, STOP + 1)  # so that a restore that did nothing would show
                training.trainer.restore(CheckpointFile(folder / f"{case}.pt").load(mmap=True))
                losses += training.learn(STOP, UPDATES)
                results[case, way] = {
                    "losses": losses,
                    "state": training.trainer.state(),
                    "draft": training.trainer.draft().tensors,
                    "bytes": training.held_bytes(),
                }
        torch.save(results, folder / f"rank-{world.rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
