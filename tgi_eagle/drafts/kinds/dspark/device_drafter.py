"""Serves a DSpark draft on a GPU. After DFlash's pass, a level costs only the Markov head."""

from torch import Tensor

from tgi_eagle.backends.cuda.graphs import Inputs, Outputs
from tgi_eagle.drafts.kinds.dflash.device_drafter import DFlashDeviceDrafter
from tgi_eagle.drafts.kinds.dspark.drafter import DSparkDrafter
from tgi_eagle.drafts.kinds.graphed_drafter import AcceptedPaths
from tgi_eagle.speculate.device_search import Ranked, SearchShape, grow_on_device


class DSparkDeviceDrafter(DFlashDeviceDrafter, DSparkDrafter):
    def _trees(
        self, search: SearchShape, inputs: Inputs, paths: AcceptedPaths, logits: Tensor
    ) -> Outputs:
        if (markov := self._markov) is None:
            return super()._trees(search, inputs, paths, logits)
        roots = inputs["positions"] + paths.lengths

        def expand(depth: int, tokens: Tensor, above: Tensor | None = None) -> Ranked:
            scores = markov.bias(markov.embed(tokens.flatten()))
            scores.unflatten(0, tokens.shape).add_(logits[:, depth, None])
            return self._rank(scores, inputs, roots, depth + 1, search.children)

        return grow_on_device(search, expand(0, paths.newest(paths.tokens)[:, None]), expand)
