"""Random steps, for comparing a backend's attention with the reference's."""

from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.core.tree import Tree
from tgi_eagle.inputs.prompt import linear_layout

SLOTS = 300


def random_step(rng, page_size, prefix_start):
    """Three sequences on shuffled pages, each with a chain, maybe an image span, and a tree."""
    pages = rng.sample(range(SLOTS // page_size), SLOTS // page_size)
    builder = StepBuilder(prefix_start)
    for owner in range(3):
        table = PageTable(page_size, pages[owner::3])
        start, length = rng.randrange(prefix_start, 40), rng.randrange(1, 20)
        spans = [range(start + 1, start + length - 1)] if rng.random() < 0.5 else []
        builder.add_chain(table, linear_layout, start, [0] * length, spans)
        tree = Tree(0)
        for node in range(rng.randrange(12)):
            tree.add(rng.randrange(len(tree)), node)
        builder.add_nodes(table, linear_layout, start + length - 1, tree, first=1)
    return builder.build()
