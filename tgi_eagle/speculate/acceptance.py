"""The one acceptance rule. The target chooses every token; a tree only saves it passes."""

from collections.abc import Callable

from tgi_eagle.core.tree import ROOT, Tree


def accept(tree: Tree, emit: Callable[[int], int | None]) -> list[int]:
    """Descends while a child holds the target's choice, and returns the nodes passed, root first.

    `emit(node)` chooses and emits the token that follows a node. It returns that token, or None if
    the answer ends there.
    """
    path = [ROOT]
    while (token := emit(path[-1])) is not None:
        child = tree.child(path[-1], token)
        if child is None:
            break
        path.append(child)
    return path
