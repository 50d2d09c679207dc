"""The interface between the engine and anything that proposes tokens."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import MAX_SPECULATE
from tgi_eagle.core.pages import PageTable
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.speculate.proposal import Proposal

if TYPE_CHECKING:
    from tgi_eagle.speculate.lookup import Matcher


class Noise(NamedTuple):
    """How the target samples, so that a draft can rank candidates under the same noise."""

    seed: int
    temperature: float


class DraftOutput(NamedTuple):
    """A network's output for some rows."""

    state: Tensor  # [rows, width], from which their children's guesses are made
    logits: Tensor  # [rows, draft vocab]


@dataclass
class DraftState:
    """What drafters keep for one sequence. It is replaced when the sequence loses its pages."""

    is_stale: bool = False  # the drafter failed for it, and cannot catch up
    # The drafter was swapped in when the sequence had pages, whose entries are thus not its own.
    predates_drafter: bool = False
    awaits_aux: bool = False  # and it has nothing to propose from before the next commit
    # The aux states that the drafter has yet to see, and their logical positions.
    pending_aux: list[Tensor] = field(default_factory=list)  # each [tokens, aux width]
    pending: range = range(0)
    root: DraftOutput | None = None  # the network's one row for the newest token
    matcher: "Matcher | None" = None  # prompt lookup's
    own: Any = None  # for a kind of drafter that needs more

    def clear_pending(self) -> None:
        self.pending, self.pending_aux = range(0), []


@dataclass(eq=False)
class SequenceData:
    """The part of a sequence that a drafter reads."""

    prompt: Prompt
    tokens: list[int]  # the prompt's, then the answer's
    table: PageTable
    noise: Noise | None  # None when greedy
    adapter: int = 0  # its number among the target's; 0: none
    draft: DraftState = field(default_factory=DraftState)


class Committed(NamedTuple):
    """Consecutive tokens that the target has run. `sequence.tokens` holds the one after them."""

    sequence: SequenceData
    start: int  # logical position of the first
    aux: Tensor  # [tokens, aux layers * hidden_size]

    @classmethod
    def pending_of(cls, sequence: SequenceData) -> Self:
        """Those that the drafter has yet to see."""
        states = sequence.draft.pending_aux
        aux = states[0] if len(states) == 1 else torch.cat(states)
        return cls(sequence, sequence.draft.pending.start, aux)


class TreeBudget(NamedTuple):
    sequence: SequenceData
    nodes: int  # below the root
    depth: int
    floor: float | None = None  # the least probability at which a node is worth expanding


class Drafter(Protocol):
    """A subclass that reads only the tokens needs nothing but `propose`."""

    aux_layer_ids: tuple[int, ...] = ()  # the target's aux states that it reads
    slot_bytes: int = 0  # the memory that it needs for each slot of the KV cache
    max_depth: int = MAX_SPECULATE  # how many tokens it can see ahead
    is_parallel: bool = False  # one pass makes all its guesses, so depth costs it nothing

    def allocate(self, slots: int) -> None:
        """Makes its own KV cache, which the target's page tables index."""
        return

    def bind(self, cache: KVCache) -> None:
        """Gives it the target's KV cache, which replaces any that it was given before."""
        return

    def take_cache(self, previous: "Drafter") -> bool:
        """At a swap, in place of `allocate`: goes on with that one's KV cache, if it suits."""
        return False

    def zero_entries(self, slots: Tensor) -> bool:
        """At a swap, for running sequences. If it cannot join those, it returns False."""
        return not self.slot_bytes

    def lookahead(self, nodes: int) -> int:
        """The slots after the root that it may write while it builds a tree of this size."""
        return 0

    def extend(self, committed: Sequence[Committed]) -> None:
        """Takes note of tokens. Every committed token passes through here, in order.

        If this or `propose` raises for a batch, it is called again for each sequence alone.
        """
        return

    @abstractmethod
    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        """One tree for each budget, in order, below its sequence's last token."""
