"""A smaller model with the target's tokenizer, as a draft with a KV cache of its own.

It has no vision tower. Where the prompt has a picture, it reads the placeholder tokens as text.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tgi_eagle.backends.precision import INT8
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import SINGLE_PROCESS
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.step import RotaryLayout, StepBuilder
from tgi_eagle.drafts.language_model.drafter import LanguageModelDrafter
from tgi_eagle.drafts.language_model.network import Network, Query
from tgi_eagle.inputs.prompt import linear_layout
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.stack import DecoderStack
from tgi_eagle.loading.stored import StoredModel, open_model
from tgi_eagle.loading.target import Target, load_tokenizer
from tgi_eagle.speculate.drafter import Committed, SequenceData
from tgi_eagle.speculate.tree_search import Children


class SmallModelDrafter(LanguageModelDrafter):
    aux_layer_ids = (0,)  # it reads no state, but only a drafter that asks for one gets `extend`

    def __init__(self, folder: Path, target: Target, options: ModelOptions) -> None:
        model = open_model(str(folder))
        name = options.draft_name or str(folder)
        _check_tokenizers(name, load_tokenizer(model.checkpoint), target.tokenizer)
        network, self.weight_bytes = _load_network(name, model, target)
        super().__init__(network, target, options)
        self.slot_bytes = network.stack.slot_bytes

    def allocate(self, slots: int) -> None:
        self._passes = None  # the old cache goes before the new one is made
        self._passes = self.create_passes(self.network.stack.create_kv_cache(slots))

    def extend(self, committed: Sequence[Committed]) -> None:
        """It runs one token ahead of the target, so that this pass is the root's too.

        That also keeps it out of a shared page, whose last token the target runs again.
        """
        builder = StepBuilder()
        queries = []
        for sequence, start, aux in committed:
            first, stop = start + 1 if start else 0, start + len(aux) + 1
            tokens = [self._known(token) for token in sequence.tokens[first:stop]]
            builder.add_chain(sequence.table, linear_layout, first, tokens)
            queries.append(Query(len(builder) - 1, sequence.noise, stop))
        for item, children in zip(committed, self._run(builder, queries), strict=True):
            item.sequence.draft.own = children

    def _root_children(self, sequences: list[SequenceData]) -> list[Children]:
        return [sequence.draft.own for sequence in sequences]

    def _layout(self, sequence: SequenceData) -> RotaryLayout:
        return linear_layout

    def _known(self, token: int) -> int:
        """A vision target's placeholders may lie beyond a text model's vocabulary."""
        return token if token < self.network.stack.spec.vocab_size else 0


def _check_tokenizers(name: str, theirs: Any, ours: Any) -> None:
    """Added tokens may differ, as they do between a vision model and its text model."""
    own, added = theirs.get_vocab(), {*theirs.added_tokens_decoder, *ours.added_tokens_decoder}
    for token, token_id in sorted(ours.get_vocab().items(), key=lambda item: item[1]):
        if token_id not in added and own.get(token) != token_id:
            found = f"number {own[token]}" if token in own else "missing"
            raise SetupError(
                f"{name} cannot draft for this model, since it has another tokenizer: "
                f"the model's token number {token_id}, {token!r}, is {found} there"
            )


def _load_network(name: str, model: StoredModel, target: Target) -> tuple[Network, int]:
    """In 8 bits on a CPU, as other drafts are. Its size in bytes comes with it."""
    backend, weights = target.backend, model.weights
    if backend.has_integer_kernels and target.dtype != "float32":
        weights = replace(weights, weight_type=INT8.decoder, head_type=INT8.head)
    try:
        stack = DecoderStack(LayerLoader(model.spec, weights, backend, SINGLE_PROCESS))
        decoder = Decoder(stack, model.weights)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"the draft {name} does not fit on the GPU beside the model") from error
    vocab_size = min(model.spec.vocab_size, target.spec.vocab_size)
    size = decoder.weight_bytes or model.decoder_parameters * backend.dtype.itemsize
    return Network(stack, decoder.embed, decoder.capped, vocab_size), size
