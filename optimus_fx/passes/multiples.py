"""Lets sequence parallelism divide a size that varies.

A graph is lowered for the microbatches in which such a size is a multiple of the TP degree. Its
symbol then stands for one rank's share, so the passes can see that the whole divides.
"""

import functools
from collections.abc import Sequence

import sympy
from torch.fx import Graph

from optimus_fx.ir.graphs import with_sizes
from optimus_fx.ir.sizes import Size, index_of, quotient, substitute

Multiples = tuple[tuple[sympy.Symbol, int], ...]  # each size, and what it is a multiple of


def in_shares(size: Size, multiples: Multiples) -> Size:
    """Rewrites `size` in symbols that each stand for one rank's share."""
    return substitute(size, {symbol: factor * symbol for symbol, factor in multiples})


def graph_in_shares(graph: Graph, multiples: Multiples) -> Graph:
    if not multiples:
        return graph
    copies = with_sizes(graph.nodes, functools.partial(in_shares, multiples=multiples))
    return copies[graph.output_node()].graph


def shares(sizes: Sequence[Size], multiples: Multiples) -> tuple[Size, ...]:
    """Turns the sizes that a graph runs with into those of its `graph_in_shares`."""
    factors = {index_of(symbol): factor for symbol, factor in multiples}
    return tuple(
        quotient(size, factors[index]) if index in factors else size
        for index, size in enumerate(sizes)
    )
