"""What an engine has done since it started."""

from collections import Counter
from dataclasses import dataclass, field

from tgi_eagle.core.tree import Tree


@dataclass
class TreeCounts:
    """Verification steps, counted by what their tree was and by how far the target followed it."""

    by_nodes: Counter[int] = field(default_factory=Counter)
    by_depth: Counter[int] = field(default_factory=Counter)
    by_accepted: Counter[int] = field(default_factory=Counter)

    def add(self, tree: Tree, accepted: int) -> None:
        self.by_nodes[len(tree) - 1] += 1
        self.by_depth[max(map(len, tree.paths))] += 1
        self.by_accepted[accepted] += 1

    @property
    def tokens_per_step(self) -> float:
        accepted = sum(depth * steps for depth, steps in self.by_accepted.items())
        return 1 + accepted / max(1, self.by_accepted.total())

    def reach(self, depth: int) -> float:
        """The share of steps that accepted a token at this depth."""
        steps = sum(count for accepted, count in self.by_accepted.items() if accepted >= depth)
        return steps / max(1, self.by_accepted.total())


@dataclass
class EngineStats:
    image_trees: TreeCounts = field(default_factory=TreeCounts)  # of prompts with an image
    text_trees: TreeCounts = field(default_factory=TreeCounts)
    opted_out_steps: int = 0  # of those trees, the ones of requests with `speculate` 0
    prompt_tokens: int = 0
    reused_prompt_tokens: int = 0
    tower_calls: int = 0
    preemptions: int = 0
    failed_requests: int = 0
    draft_swaps: int = 0
    draft_refusals: int = 0  # of a watched folder's drafts
    # Of the steps that ran no prompt.
    decoding_steps: int = 0
    decoding_seconds: float = 0.0
    drafting_seconds: float = 0.0
    verifying_seconds: float = 0.0
    waiting_seconds: float = 0.0  # for a GPU; the rest is the host's own work
    eager_steps: int = 0  # on a GPU, with a pass that had no CUDA graph

    def reset(self) -> None:
        vars(self).update(vars(EngineStats()))
