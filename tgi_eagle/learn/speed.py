"""The speed that a draft promises, from its tokens a step and from what a step then costs.

Costs are in plain steps of the target. A replayed draft's are estimated from sizes, since the
learner's clock also counts its pauses and the time that other processes take from it.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

from tgi_eagle.drafts.config import HEAD, DraftConfig
from tgi_eagle.drafts.kinds.dspark import MARKOV_OUTPUT
from tgi_eagle.drafts.language_model.drafter import LanguageModelDrafter
from tgi_eagle.engine.statistics import EngineStats, TreeCounts
from tgi_eagle.learn.first_draft import block_size
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter

MARGIN = 1.03  # a candidate must be this much faster, since a swap empties the prefix cache

# On a CPU, a step of 8 rows takes 1.2 to 1.4 times as long as one of a single row.
_CPU_NODE_COST = 0.04
_GPU_NODE_COST = 0.01
_PASS_OVERHEAD_LAYERS = 0.5  # ranking a draft pass's guesses and building its step
_LEAST_LAYERS = 24  # a shallower target's step is mostly such overhead too
_LEAST_LIVE_STEPS = 200


class Score(NamedTuple):
    tokens_per_step: float
    speed: float  # against plain decoding

    def __str__(self) -> str:
        return f"τ {self.tokens_per_step:.2f} ({self.speed:.2f}x plain decoding)"


def unmeasured_score(drafter: Drafter | None) -> Score:
    """For a draft that has not served enough to tell. A language model's passes have been timed."""
    if isinstance(drafter, LanguageModelDrafter) and drafter.costs is not None:
        return _USUAL._replace(speed=drafter.costs.speed_up(drafter.agreement))
    return _USUAL


_USUAL = Score(tokens_per_step=2.4, speed=1.3)


@dataclass(frozen=True)
class CostModel:
    node: float  # of verifying one more
    target_bytes: float  # that a step reads on each rank
    target_layers: int
    draft_weight_bytes: int

    @classmethod
    def of(cls, target: Target) -> Self:
        backend, spec = target.backend, target.spec
        layers = max(len(spec.layers), _LEAST_LAYERS)
        weights = layers * spec.layer_parameters + spec.vocab_size * spec.hidden_size
        is_int8 = backend.has_integer_kernels and target.dtype != "float32"
        return cls(
            node=_GPU_NODE_COST if backend.is_async else _CPU_NODE_COST,
            target_bytes=weights * target.precision.weight_bytes / target.decoder.group.size,
            target_layers=layers,
            draft_weight_bytes=1 if is_int8 else backend.dtype.itemsize,
        )

    def drafting(self, config: DraftConfig, levels: float) -> float:
        """One tree of that depth. A pass of a draft is bound by reading its weights."""
        shapes = config.tensor_shapes()
        weights = sum(math.prod(s) for name, s in shapes.items() if name.startswith("layers."))
        weights += math.prod(config.optional_shapes()[HEAD])
        per_weight = self.draft_weight_bytes / self.target_bytes
        reading, overhead = weights * per_weight, _PASS_OVERHEAD_LAYERS / self.target_layers
        if (rows := block_size(config)) is None:
            return levels * (reading + overhead)
        markov_head = math.prod(shapes.get(f"{MARKOV_OUTPUT}.weight", [0])) * per_weight
        # A further row slows the draft's pass by the share by which a node slows the target's.
        return reading * (1 + self.node * (rows - 1)) + overhead + levels * markov_head

    def verifying(self, counts: TreeCounts) -> float:
        nodes = sum(size * steps for size, steps in counts.by_nodes.items())
        return 1 + self.node * nodes / max(1, counts.by_nodes.total())


@dataclass(frozen=True)
class LiveCounts:
    """For a draft that cannot be replayed without the target, such as `self`."""

    trees: TreeCounts
    drafting_seconds: float
    verifying_seconds: float

    @classmethod
    def of(cls, statistics: EngineStats) -> Self:
        """A copy, made on the engine's thread."""
        images, texts = statistics.image_trees, statistics.text_trees
        trees = TreeCounts(
            by_nodes=images.by_nodes + texts.by_nodes,
            by_accepted=images.by_accepted + texts.by_accepted,
        )
        return cls(trees, statistics.drafting_seconds, statistics.verifying_seconds)

    def since(self, earlier: "LiveCounts") -> "LiveCounts":
        by_nodes: Counter[int] = self.trees.by_nodes - earlier.trees.by_nodes
        by_accepted: Counter[int] = self.trees.by_accepted - earlier.trees.by_accepted
        return LiveCounts(
            TreeCounts(by_nodes=by_nodes, by_accepted=by_accepted),
            self.drafting_seconds - earlier.drafting_seconds,
            self.verifying_seconds - earlier.verifying_seconds,
        )

    def score(self, costs: CostModel) -> Score | None:
        """None if there are too few steps to tell."""
        if self.trees.by_nodes.total() < _LEAST_LIVE_STEPS or self.verifying_seconds <= 0:
            return None
        step = costs.verifying(self.trees) * (1 + self.drafting_seconds / self.verifying_seconds)
        return Score(self.trees.tokens_per_step, self.trees.tokens_per_step / step)
