"""A rank that trains many tiny drafts in many ways, and saves how each went.

Its arguments are the target's folder and a folder for the results. That one has `features`, and a
checkpoint `CASE.pt` for each case, from one process that stopped after `STOP` updates.
"""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.driving import random_draft
from tests.support.random_features import random_features
from tests.support.zoo import TINY_TRAINING
from tgi_eagle.core.group import SINGLE_PROCESS
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.ranks import load_leader_target
from tgi_eagle.train import loop, objective
from tgi_eagle.train.checkpoint import CheckpointFile
from tgi_eagle.train.mixed_precision import fast_products
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import DATA_PARALLEL, DraftShape, Parallelism, TrainSettings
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
# The cases of each way, by the number of ranks. Of four, each pair splits its own samples.
PLANS = {
    2: {"data-parallel": ["eagle3", "medusa"], "fsdp": list(CASES), "context": list(CASES)},
    4: {"both": ["eagle3", "dspark"]},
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


class PeakBytes(TorchDispatchMode):
    """Of the tensors that were made under it and are alive at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made = [each for each in tree_leaves(result) if type(each) is torch.Tensor]
        self._storages.update(each.untyped_storage() for each in made)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result


def peak_bytes(target, world=SINGLE_PROCESS, parallelism=DATA_PARALLEL):
    """In an update of a draft whose weights outweigh its activations, for each weight."""
    draft = random_draft(target, intermediate_size=2048, windows=(None,) * 3)
    settings = TrainSettings(unroll_steps=2, mixed_precision=False)
    trainer = Trainer(draft, target, settings, world, parallelism)
    with PeakBytes() as measured:
        trainer.learn([random_features(target, 4, [range(3, 4)])], 1, 1e-3, update=0)
    return measured.peak / sum(tensor.numel() for tensor in draft.tensors.values())


def whole_run(target, out, **options):
    settings = replace(TINY_TRAINING, epochs=2, batch_tokens=32)
    run = Run(target, DraftShape("dspark", 240), settings, out, out / "work", **options)
    return run.from_features(out.parent / "features")


def _stop_half_way(phase, done, remark):
    if phase == "Learning" and done > 0.5:
        raise KeyboardInterrupt


def _train_case(target, folder, world, case, way):
    training = Training(target, case, world, WAYS[way])
    losses = training.learn(0, STOP)
    stopped = training.trainer.state()
    if world.rank == 0:
        CheckpointFile(folder / f"{case}-{way}.pt").save(stopped)
    training = Training(target, case, world, WAYS[way])
    training.trainer.restore(CheckpointFile(folder / f"{case}.pt").load(mmap=True))
    return {
        "losses": losses + training.learn(STOP, UPDATES),
        "state": training.trainer.state(),
        "draft": training.trainer.draft().tensors,
        "bytes": training.held_bytes(),
    }


def main(model, folder):
    folder = Path(folder)
    objective.PIECE_LOGITS["cpu"] = 2048  # so that the ranks have unequal numbers of pieces
    loop._CHECKPOINT_SECONDS = 0
    with load_leader_target(ModelOptions(model, backend="cpu", dtype="bfloat16")) as loaded:
        target, world = loaded
        results = {
            (case, way): _train_case(target, folder, world, case, way)
            for way, cases in PLANS[world.size].items()
            for case in cases
        }
        if world.size == 2:
            results["peak"] = peak_bytes(target, world, WAYS["fsdp"])
            ranks = {"replicas": world, "parallelism": WAYS["both"]}
            with suppress(KeyboardInterrupt):
                whole_run(target, folder / "stopped", progress=_stop_half_way, **ranks)
        torch.save(results, folder / f"rank-{world.rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
