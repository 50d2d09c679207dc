"""The interface of a drafter that takes in new tokens and grows its trees in one CUDA graph."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from tgi_eagle.core.options import MAX_GRAPH_ROWS
from tgi_eagle.speculate.drafter import Committed, Drafter, SequenceData, TreeBudget
from tgi_eagle.speculate.proposal import Proposal

if TYPE_CHECKING:
    from tgi_eagle.backends.cuda.recorder import Recorder


class VerifiedTree(NamedTuple):
    """One sequence's rows in a pass of the target."""

    sequence: SequenceData
    first_row: int
    rows: int
    position: int  # its root's logical position
    may_grow: bool  # it has the pages for another tree


class VerifiedRows(NamedTuple):
    """A pass of the target that the device may still be running."""

    trees: Sequence[VerifiedTree]
    links: Tensor  # [rows, 3]: a node's token, its parent's row, and the token chosen after it
    aux: Tensor  # [rows, aux layers * hidden_size]


class DeviceDrafter(Drafter):
    """Its proposals are unread, may exceed their budgets, and last only until its next call."""

    ran_eagerly = False  # set by a pass that had no graph

    def suits_graph(self, batch: int, nodes: int) -> bool:
        """Start-up captures and times only such passes, which bounds the memory that it takes."""
        return batch * nodes <= MAX_GRAPH_ROWS

    @abstractmethod
    def capture(
        self,
        recorder: "Recorder",
        batch_sizes: Sequence[int],
        tree_sizes: Sequence[int],
        rows: int,
        pages: int,
    ) -> None:
        """Makes its graphs, to follow passes of up to `rows`, on page tables of up to `pages`."""

    @abstractmethod
    def drop_graphs(self) -> None:
        """They hold the address of its KV cache, so they must go before that does."""

    @abstractmethod
    def run_on_padding(self, batch: int, nodes: int) -> None:
        """Costs what a proposal does, but for its attention, and changes nothing."""

    @abstractmethod
    def newest_rows(self, batch: int, nodes: int) -> int:
        """How many tokens of each sequence it can take in with a proposal."""

    @abstractmethod
    def extend_and_propose(
        self, committed: Sequence[Committed], budgets: Sequence[TreeBudget]
    ) -> Proposal:
        """There is one item for each budget, with its newest tokens."""

    @abstractmethod
    def propose_ahead(self, verified: VerifiedRows, nodes: int) -> Proposal:
        """The same after the tokens that the host will accept from these trees."""
