"""Tensor parallel and data parallel groups, of the processes that a launcher has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from tgi_eagle.core.errors import RankLostError, SetupError, one_line
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup

_NO_TIMEOUT = timedelta(days=3650)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Ranks:
    shards: ProcessGroup = SINGLE_PROCESS  # tensor parallel: those with one copy of the target
    replicas: ProcessGroup = SINGLE_PROCESS  # data parallel: the first rank of each copy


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
    """Consecutive ranks share a copy of the target. A collective may take `step_seconds`."""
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
            backend="gloo",
            init_method=os.getenv("TGI_EAGLE_RENDEZVOUS"),
            timeout=_RENDEZVOUS_TIMEOUT,
            world_size=size,
            rank=rank,
        )
        _check_same_device_kind(device_kind, rank, size)
        tp_groups = [list(range(first, first + num_shard)) for first in range(0, size, num_shard)]
        shards = [
            _group(members, rank, kind, timedelta(seconds=step_seconds)) for members in tp_groups
        ]
        replicas = _group([members[0] for members in tp_groups], rank, kind, _NO_TIMEOUT)
    except (ValueError, RuntimeError, RankLostError) as error:
        raise SetupError(f"the {size} ranks cannot meet: {one_line(error)}") from error
    yield Ranks(shards[rank // num_shard], replicas)
    distributed.destroy_process_group()  # not after an error: a dead rank would hold it up


def split_group(group: ProcessGroup, size: int) -> ProcessGroup:
    """This member's run of `size` consecutive ones, for tensors only. Every member must call it."""
    if size == group.size:
        return group
    if size == 1:
        return SINGLE_PROCESS
    first = group.rank - group.rank % size
    members = distributed.get_process_group_ranks(group.tensors)[first : first + size]
    kind = distributed.get_backend(group.tensors)
    # Locally, since tensor parallel workers are already waiting for their leaders' steps.
    tensors = distributed.new_group(members, _NO_TIMEOUT, kind, use_local_synchronization=True)
    return ProcessGroup(group.rank - first, size, tensors)


def _check_same_device_kind(device_kind: str, rank: int, size: int) -> None:
    """A rank that fell back to the CPU would never meet the others in a collective."""
    kinds = ProcessGroup(rank, size).all_gather_object(device_kind)
    if len(set(kinds)) > 1:
        raise SetupError(
            f"rank {kinds.index('cpu')} cannot use its GPU, and others can; "
            "--backend cuda says why, and --backend cpu does without"
        )


def _group(members: list[int], rank: int, kind: str, timeout: timedelta) -> ProcessGroup:
    """Every process must make every group, member or not."""
    if len(members) == 1:
        return SINGLE_PROCESS
    tensors = distributed.new_group(members, timeout, kind)
    values = distributed.new_group(members, _NO_TIMEOUT, "gloo")
    commands = distributed.new_group(
        members, timeout if rank == members[0] else _NO_TIMEOUT, "gloo"
    )
    if rank not in members:
        return SINGLE_PROCESS
    return ProcessGroup(members.index(rank), len(members), tensors, values, commands)
