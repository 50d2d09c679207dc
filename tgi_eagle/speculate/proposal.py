"""The draft tokens of a batch, as flat tensors; compare vLLM's `SpecDecodeMetadata`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.core.tree import ROOT, Tree

Node = tuple[float, float, float]  # a token, its parent and its log-probability, as read back


@dataclass(frozen=True)
class Proposal:
    """The nodes below each sequence's root, one tree after another, on any device.

    Within a tree the root is node 0, and parents precede their children. A drafter that has failed
    for one sequence gives it a node whose log-probability is NaN.
    """

    tokens: Tensor  # [nodes], int64
    parents: Tensor  # [nodes], int64
    logprobs: Tensor  # [nodes], of each node's whole path
    counts: list[int]  # the nodes of each tree
    # The backend's device may still be computing them, so the host must not wait to read them.
    is_async: bool = False

    @classmethod
    def from_trees(cls, trees: Sequence[Tree]) -> Self:
        tokens: list[int] = []
        parents: list[int] = []
        logprobs: list[float] = []
        for tree in trees:
            tokens += tree.tokens[1:]
            parents += tree.parents[1:]
            logprobs += tree.logprobs[1:]
        # NumPy makes small arrays several times faster than PyTorch does.
        return cls(
            tokens=torch.from_numpy(np.array(tokens, np.int64)),
            parents=torch.from_numpy(np.array(parents, np.int64)),
            logprobs=torch.from_numpy(np.array(logprobs, np.float64)),
            counts=[len(tree) - 1 for tree in trees],
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(
            tokens=torch.cat([part.tokens for part in parts]),
            parents=torch.cat([part.parents for part in parts]),
            logprobs=torch.cat([part.logprobs for part in parts]),
            counts=[count for part in parts for count in part.counts],
            is_async=parts[0].is_async,
        )

    def copy(self) -> Self:
        """Without a graph's padding, and safe from its next replay."""
        tokens, parents, logprobs = (each[: sum(self.counts)].clone() for each in self.tensors)
        return replace(self, tokens=tokens, parents=parents, logprobs=logprobs)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.tokens, self.parents, self.logprobs

    def read(self) -> list[list[Node]]:
        """Each tree's nodes."""
        tokens, parents, logprobs = (tensor.tolist() for tensor in self.tensors)
        nodes = zip(tokens, parents, logprobs, strict=True)
        return [list(islice(nodes, count)) for count in self.counts]


def build_tree(root_token: int, nodes: Sequence[Node], vocab_size: int) -> Tree:
    """Raises ArithmeticError or ValueError for nodes that cannot be verified."""
    tree = Tree(root_token)
    for node, (token, parent, logprob) in enumerate(nodes, 1):
        if not math.isfinite(logprob):
            raise ArithmeticError("the draft's logits are not finite")
        if not 0 <= token < vocab_size:
            raise ValueError("the draft proposed a token outside the vocabulary")
        if not ROOT <= parent < node:
            raise ValueError("the draft proposed a node that does not follow its parent")
        tree.add(int(parent), int(token), logprob)
    return tree


def faulty_tree(root: int) -> Tree:
    """One that `build_tree` refuses, so that the draft fails for that sequence alone."""
    tree = Tree(root)
    tree.add(ROOT, 0, logprob=math.nan)
    return tree
