"""The kinds of draft that can be served."""

from collections.abc import Callable

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.drafts.kinds.growing import GrowingDrafter
from tgi_eagle.drafts.kinds.stateless import MedusaDrafter, MlpDrafter
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.tree_search import Paths

# By the `kind` of a draft's config.
DRAFTERS: dict[str, Callable[[Draft, Target, Paths | None, bool], GrowingDrafter]] = {
    "eagle3": EagleDrafter,
    "eagle1": EagleDrafter,
    "medusa": MedusaDrafter,
    "mlp": MlpDrafter,
}


def create_drafter(
    draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
) -> GrowingDrafter:
    return DRAFTERS[draft.config.kind](draft, target, paths, quantize)
