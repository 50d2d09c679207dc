from types import SimpleNamespace

import torch

from tests.support.compile_cases import meta
from tgi_eagle.backends.cuda.kernels.block_trees import best_first_trees
from tgi_eagle.backends.cuda.kernels.trees import Merging, follow_paths, place_trees


def usual():
    numbers, table = meta(16, dtype=torch.long), meta(16, 7, dtype=torch.long)
    fields = ("tokens", "logical_positions", "rotary_positions", "slots")
    step = SimpleNamespace(**dict.fromkeys(fields, numbers), branch_slots=table)
    proposal = [numbers, numbers, meta(16, dtype=torch.float32)]
    place_trees(step, numbers, table, numbers, proposal, 128_256, Merging(8, 0.98, 0.5))
    follow_paths(table, numbers, numbers, longest=9)
    best_first_trees(
        meta(2, 15, 8, dtype=torch.float32), meta(2, 15, 8, dtype=torch.long), 15, -1e4
    )
