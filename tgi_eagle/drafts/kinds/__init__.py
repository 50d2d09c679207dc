"""The kinds of draft. Each is one module or package, and one entry of `KINDS`."""

from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import dflash, dspark, eagle, medusa, mlp, peagle
from tgi_eagle.drafts.kinds.base import DraftKind
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.tree_search import Paths

# By the `kind` in a draft's config.json.
KINDS: dict[str, DraftKind] = {
    "eagle3": eagle.KIND,
    "eagle1": eagle.KIND,
    "peagle": peagle.KIND,
    "dflash": dflash.KIND,
    "dspark": dspark.KIND,
    "medusa": medusa.KIND,
    "mlp": mlp.KIND,
}


def create_drafter(
    draft: Draft, target: Target, paths: Paths | None = None, quantize: bool | None = None
) -> Drafter:
    """As it is served, by default: a backend may quantize it unless --dtype is float32."""
    if quantize is None:
        quantize = target.dtype != "float32"
    return KINDS[draft.config.kind].drafter(draft, target, paths, quantize)
