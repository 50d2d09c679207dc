"""The processes of a run under torchrun. Without it, there is one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from torch import distributed

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import ALONE, Group

_PATIENCE = timedelta(hours=24)  # one rank's share of a capture may end long before another's


@dataclass(frozen=True)
class Ranks:
    world: Group = ALONE
    shards: Group = ALONE  # those that hold one copy of the target between them

    @property
    def replica(self) -> int:
        return self.world.rank // self.shards.size

    @property
    def replicas(self) -> int:
        return self.world.size // self.shards.size

    @property
    def leads(self) -> bool:
        return self.world.rank == 0

    def share_folder(self, folder: Path) -> None:
        """Makes the folder, and checks that all ranks see the same one."""
        mark = folder / self.world.agree(f".{secrets.token_hex(8)}")
        if self.leads:
            folder.mkdir(parents=True, exist_ok=True)
            mark.touch()
        self.world.agree(None)
        is_shared = all(self.world.gather(mark.exists()))
        if self.leads:
            mark.unlink()
        if not is_shared:
            raise SetupError(f"{folder} must be on a file system that every machine shares")


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    size = int(os.getenv("WORLD_SIZE", "1"))
    if size == 1:
        yield Ranks()
        return
    try:
        distributed.init_process_group("gloo", timeout=_PATIENCE)
    except (ValueError, RuntimeError) as error:
        raise SetupError(f"WORLD_SIZE is {size}, but the ranks cannot meet: {error}") from error
    try:
        yield Ranks(Group(distributed.get_rank(), size))
    finally:
        distributed.destroy_process_group()
