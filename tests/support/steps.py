"""Random steps, for comparing a backend's attention with the reference's."""

from dataclasses import replace

import torch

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
        builder.add_nodes(
            table, linear_layout, start + length - 1, _tree(rng, rng.randrange(12)), 1
        )
    return builder.build()


def step_of(rng, sequences, slots):
    """Each of `sequences` is a chunk's start, its length, its image spans and a tree's nodes."""
    pages, builder = rng.sample(range(slots // 16), slots // 16), StepBuilder()
    for start, length, spans, nodes in sequences:
        table = PageTable(16, [pages.pop() for _ in range((start + length + nodes) // 16 + 1)])
        builder.add_chain(table, linear_layout, start, [0] * length, spans)
        builder.add_nodes(table, linear_layout, start + length - 1, _tree(rng, nodes), first=1)
    return builder.build()


def padded(rng, step, spare_slot):
    """The step as a graph has it, with padding rows anywhere, and where its own rows now are."""
    count = len(step.tokens)
    sources = torch.tensor(sorted([*range(count), *rng.choices(range(count), k=count // 2 + 1)]))
    is_own = torch.cat([sources[:-1] != sources[1:], torch.tensor([True])])
    # Padding belongs to its neighbour's sequence, or to an unused one.
    is_foreign = ~is_own & torch.tensor([rng.random() < 0.3 for _ in sources])
    step = replace(
        step,
        tokens=step.tokens[sources],
        rotary_positions=step.rotary_positions[:, sources],
        logical_positions=step.logical_positions[sources].where(is_own, -1),
        slots=step.slots[sources].where(is_own, spare_slot),
        owners=step.owners[sources].where(~is_foreign, len(step.page_table)),
        prefix_ends=step.prefix_ends[sources].where(is_own, 0),
        branch_slots=step.branch_slots[sources],
        page_table=torch.nn.functional.pad(step.page_table, (0, 50, 0, 5)),
        chains=(),
    )
    return step, is_own.nonzero().flatten()


def _tree(rng, nodes):
    tree = Tree(0)
    for node in range(nodes):
        tree.add(rng.randrange(len(tree)), node)
    return tree
