"""Trees of candidate tokens."""

ROOT = 0


class Tree:
    """Continuations of a sequence. The root is its newest token; parents precede children.

    It holds only what the host knows. Its maker adds the nodes, and nobody changes it afterwards.
    """

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [ROOT]
        self.logprobs = [0.0]  # a drafter's belief that the target will reach each node
        # For each node, the nodes below the root that lead to it, itself last.
        self.paths: list[tuple[int, ...]] = [()]
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, logprob: float = 0.0) -> int:
        """Adds a child and returns its node. `logprob` is that of its whole path."""
        node = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(parent)
        self.logprobs.append(logprob)
        self.paths.append((*self.paths[parent], node))
        self._children.setdefault((parent, token), node)
        return node

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def depth(self, node: int) -> int:
        return len(self.paths[node])
