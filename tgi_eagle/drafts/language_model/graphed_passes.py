"""A language model's draft passes on a GPU: one graph and one small read for each level."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tgi_eagle.backends.cuda import CudaBackend, transfer
from tgi_eagle.backends.cuda.graphs import Graphs, Inputs, Outputs, bucket, page_table_of
from tgi_eagle.backends.cuda.kernels.ranking import top_children
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.noise import seed_key
from tgi_eagle.core.options import MAX_SPECULATE
from tgi_eagle.core.step import Step
from tgi_eagle.drafts.language_model.network import Network, Passes, Query
from tgi_eagle.speculate.tree_search import Children

_ROW_FIELDS = ("tokens", "logical_positions", "slots", "owners", "prefix_ends")
_LEAST_LOGPROB = -1e29  # below it, the kernel means that a token has no chance


class GraphedPasses(Passes):
    """A step that no graph fits, such as a prompt's chunk, runs eagerly."""

    def __init__(
        self, network: Network, cache: KVCache, children: int, sharpness: float, pages: int
    ) -> None:
        """`pages` is the most that one sequence can have."""
        super().__init__(network, cache, children, sharpness)
        self._pages = pages
        self._token_ids = torch.arange(network.vocab_size, device=self._backend.device)
        self._sizes: Sequence[int] = ()

    @torch.inference_mode()
    def capture(self, sizes: Sequence[int]) -> None:
        """For steps of up to these many rows."""
        backend, most = self._backend, max(sizes)
        assert isinstance(backend, CudaBackend)
        words = transfer.packed_words(self._padding(most)) + (most + 1) * self._pages
        with backend.stepping():
            packed = torch.zeros(words, dtype=torch.int64, device=backend.device)
            self._graphs: Graphs[int] = Graphs(backend.create_recorder(), packed, {})
            for rows in sorted(sizes, reverse=True):
                self._graphs.capture(self._run_graph, rows, self._padding(rows))
        self._sizes = sizes

    def run(self, step: Step, queries: Sequence[Query]) -> list[Children]:
        rows = bucket(len(step.tokens), self._sizes)
        if rows is None or step.page_table.shape[1] > self._pages:
            return super().run(step, queries)
        (ranked,) = self._graphs.replay(rows, self._arrays(step, queries, rows), {})
        tokens, logprobs = transfer.start_read(ranked)().tolist()
        return [_children(tokens[query.row], logprobs[query.row]) for query in queries]

    def _padding(self, rows: int) -> dict[str, np.ndarray]:
        """Rows that see nothing and write the spare slot. One more sequence owns them."""
        return {
            "tokens": np.zeros(rows, np.int64),
            "rotary_positions": np.zeros((3, rows), np.int64),
            "logical_positions": np.full(rows, -1),
            "slots": np.full(rows, self._cache.spare_slot),
            "owners": np.full(rows, rows),
            "prefix_ends": np.zeros(rows, np.int64),
            "branch_slots": np.zeros((rows, MAX_SPECULATE), np.int64),
            "adapters": np.zeros(rows + 1, np.int64),
            "seed_keys": np.zeros(rows, np.int64),
            "temperatures": np.zeros(rows),
            "noise_positions": np.zeros(rows, np.int64),
            "page_starts": np.zeros(rows + 1, np.int64),
            "heap": np.zeros(0, np.int64),
        }

    def _arrays(self, step: Step, queries: Sequence[Query], rows: int) -> transfer.Arrays:
        arrays = self._padding(rows)
        for name in (*_ROW_FIELDS, "rotary_positions", "branch_slots", "adapters"):
            values = getattr(step, name).numpy()
            arrays[name][tuple(map(slice, values.shape))] = values
        sequences, width = step.page_table.shape
        arrays["page_starts"][:sequences] = width * np.arange(sequences)
        arrays["heap"] = step.page_table.numpy().ravel()
        for row, noise, position in queries:
            if noise is not None:
                arrays["seed_keys"][row] = seed_key(noise.seed)
                arrays["temperatures"][row] = noise.temperature
                arrays["noise_positions"][row] = position
        return arrays

    def _run_graph(self, rows: int, inputs: Inputs) -> Outputs:
        """`[tokens or log-probabilities, rows, children]`."""
        page_size = self._backend.page_size
        step = Step(
            **{name: inputs[name] for name in _ROW_FIELDS},
            rotary_positions=inputs["rotary_positions"],
            branch_slots=inputs["branch_slots"],
            page_table=page_table_of(inputs, self._pages, self._cache, page_size),
            adapters=inputs["adapters"],
            page_size=page_size,
            prefix_start=0,
            chains=(),
        )
        logprobs, tokens = top_children(
            self._network.logits(step, self._cache),
            self._token_ids,
            inputs["seed_keys"],
            inputs["temperatures"],
            inputs["noise_positions"],
            0,
            self._children,
            self._sharpness,
        )
        return (torch.stack([tokens.double(), logprobs.double()]),)


def _children(tokens: list[float], logprobs: list[float]) -> Children:
    if math.isnan(logprobs[0]):
        return []
    pairs = zip(tokens, logprobs, strict=True)
    return [(int(token), logprob) for token, logprob in pairs if logprob > _LEAST_LOGPROB]
