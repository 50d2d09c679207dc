"""Joins the processes that a launcher or torchrun has started, by their environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.group import ALONE, Group

_FOR_EVER = timedelta(days=3650)
_TO_MEET = timedelta(minutes=30)


@dataclass(frozen=True)
class Ranks:
    shards: Group = ALONE  # those that hold one copy of the target; the first leads the others
    replicas: Group = ALONE  # the leaders of all copies


def _number(variable: str, default: int) -> int:
    text = os.getenv(variable, str(default))
    if not text.isdecimal():
        raise SetupError(f"{variable} must be a number, not {text!r}")
    return int(text)


def world_size() -> int:
    return _number("WORLD_SIZE", 1)


def local_device(kind: str) -> torch.device:
    if kind != "cuda":
        return torch.device(kind)
    index = _number("LOCAL_RANK", _number("RANK", 0) % torch.cuda.device_count())
    torch.cuda.set_device(index)
    return torch.device(kind, index)


@contextmanager
def join_ranks(num_shard: int, device_kind: str, step_seconds: float) -> Iterator[Ranks]:
    """Consecutive ranks share a copy of the target. A sum that outlasts `step_seconds` fails."""
    if (size := world_size()) % num_shard:
        raise SetupError(
            f"--num-shard {num_shard} needs a multiple of {num_shard} processes, and there are "
            f"{size}; start this command with torchrun"
        )
    if size == 1:
        yield Ranks()
        return
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // _number("LOCAL_WORLD_SIZE", size)))
    if device_kind == "cuda" and _number("LOCAL_WORLD_SIZE", 1) > torch.cuda.device_count():
        raise SetupError(f"there are more ranks than the {torch.cuda.device_count()} GPUs")
    local_device(device_kind)
    rank, kind = _number("RANK", 0), "nccl" if device_kind == "cuda" else "gloo"
    try:
        distributed.init_process_group(
            "gloo", os.getenv("TGI_EAGLE_RENDEZVOUS"), _TO_MEET, size, rank
        )
        teams = [list(range(first, first + num_shard)) for first in range(0, size, num_shard)]
        shards = [_group(team, rank, kind, timedelta(seconds=step_seconds)) for team in teams]
        replicas = _group([team[0] for team in teams], rank, kind, _FOR_EVER)
    except (ValueError, RuntimeError) as error:
        raise SetupError(f"the {size} ranks cannot meet: {one_line(error)}") from error
    yield Ranks(shards[rank // num_shard], replicas)
    distributed.destroy_process_group()  # not after an error: a dead rank would hold it up


def _group(members: list[int], rank: int, kind: str, patience: timedelta) -> Group:
    """Every process must make every group, member or not."""
    if len(members) == 1:
        return ALONE
    tensors = distributed.new_group(members, patience, kind)
    values = distributed.new_group(members, _FOR_EVER, "gloo")
    orders = distributed.new_group(members, patience if rank == members[0] else _FOR_EVER, "gloo")
    if rank not in members:
        return ALONE
    return Group(members.index(rank), len(members), tensors, values, orders)
