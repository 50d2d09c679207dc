"""All that one pass of the decoder reads, and what every tensor parallel rank does with it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Chain, Step
from tgi_eagle.layers.stack import DecoderStack


class PassInputs(NamedTuple):
    embeddings: Tensor  # [rows, hidden_size], or as wide as the features of its images
    step: Step
    edits: Sequence[Tensor]  # of the KV cache, which come first
    aux_layer_ids: Sequence[int]
    has_logits: bool = False
    logit_rows: Tensor | None = None  # if not all

    def flatten(self) -> tuple[dict[str, Any], list[Tensor]]:
        """A description that is JSON, and the tensors."""
        tensors = self.step.tensors
        description = {
            "fields": {
                name: value for name, value in vars(self.step).items() if name not in tensors
            },
            "tensors": list(tensors),
            "edits": len(self.edits),
            "aux_layer_ids": self.aux_layer_ids,
            "has_logits": self.has_logits,
        }
        rows = [] if self.logit_rows is None else [self.logit_rows]
        return description, [self.embeddings, *tensors.values(), *self.edits, *rows]

    @classmethod
    def rebuild(cls, description: dict[str, Any], tensors: list[Tensor]) -> "PassInputs":
        given = iter(tensors)
        embeddings = next(given)
        fields = description["fields"] | {name: next(given) for name in description["tensors"]}
        fields["chains"] = tuple(Chain(*chain) for chain in fields["chains"])
        edits = [next(given) for _ in range(description["edits"])]
        return cls(
            embeddings,
            Step(**fields),
            edits,
            description["aux_layer_ids"],
            description["has_logits"],
            logit_rows=next(given, None),
        )


def run_pass(
    stack: DecoderStack, cache: KVCache, given: PassInputs
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The last states, the aux states, and any logits."""
    if given.edits:
        cache.apply_edits(given.edits)
    hidden, aux = stack.run(given.embeddings, given.step, cache, given.aux_layer_ids)
    if not given.has_logits:
        return hidden, aux, None
    wanted = hidden if given.logit_rows is None else hidden.index_select(0, given.logit_rows)
    return hidden, aux, stack.logits(wanted)
