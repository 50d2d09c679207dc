"""Swaps an engine's drafter between two steps, with requests running.

The aux states behind the old draft's KV cache are gone, so the new one cannot fill its own. The
prefix cache is emptied, and running sequences go on over what entries there are.
"""

from typing import TYPE_CHECKING

import torch

from tgi_eagle.core.errors import RankLostError, SetupError, one_line
from tgi_eagle.drafts.language_model.drafter import LanguageModelDrafter
from tgi_eagle.engine.step_timing import create_planner
from tgi_eagle.speculate.device_head import create_head
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.lookup import LookupDrafter
from tgi_eagle.speculate.planner import TreePlanner

if TYPE_CHECKING:
    from tgi_eagle.engine.engine import Engine


@torch.inference_mode()
def swap_drafter(engine: "Engine", drafter: Drafter | None) -> None:
    if not engine.limits.speculate:
        raise SetupError(
            "this server does not speculate (--speculate 0 or --draft none), so it takes no draft"
        )
    old, planner = engine.head.drafter, engine.head.planner
    if drafter is None and planner is None:
        drafter = LookupDrafter()  # a planner has its own
    engine.kv_cache.check_room(drafter)
    try:
        _install(engine, drafter, planner)
        return
    except RankLostError:
        raise
    except Exception as error:
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        cause = "it does not fit in memory" if is_memory else one_line(error)
    # Outside the handler, whose traceback holds the memory that the old draft needs back.
    try:
        _install(engine, old, planner)
    except Exception as error:  # no step could run now, so the shard must end and be restarted
        raise RankLostError(f"the old draft could not be restored: {one_line(error)}") from error
    raise SetupError(f"the draft could not be started: {cause}")


def _install(engine: "Engine", drafter: Drafter | None, planner: TreePlanner | None) -> None:
    head = create_head(engine.target, drafter, planner=None)
    head.follow(engine.head)
    engine.runner.release()  # graphs hold the old draft's addresses, and its aux layers
    with engine.target.backend.stepping():
        engine.kv_cache.swap_head(head, list(engine.sequences.values()))
    engine.use_head(head)
    engine.runner.prepare(engine.kv_cache.target, engine.limits)
    if planner is None:
        return
    if engine.target.backend.is_async:  # the new graphs have other costs
        head.planner = create_planner(engine.target, engine.runner, drafter)
    else:
        pass_costs = drafter.costs if isinstance(drafter, LanguageModelDrafter) else None
        head.planner = planner.for_another_draft(pass_costs, bool(drafter and drafter.is_parallel))
