"""What strategies may propose."""

from collections import Counter, defaultdict
from itertools import islice, product
from random import Random

import numpy as np
import pytest
import torch
import user_networks  # noqa: F401
from support import resolved

import nas
from nas.searching.pool import Pool
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.spaces.nb201.genotype import EDGES, Nb201Genotype

FAMILIES = {
    "cells": ["quickstart"],
    "nb201": ["nb201_cifar10"],
    "mobile": ["macro_cifar10"],
    "small": ["quickstart", "model.family=small"],
}


def pool_of(*settings):
    return Pool(SearchSpace(space_of(resolved(*settings))))


@pytest.mark.parametrize("family", FAMILIES)
def test_draws_neighbours_and_crosses_honour_both_budgets(family):
    free, rng = pool_of(*FAMILIES[family]), Random(0)
    costs = list(map(free.cost, islice(free.draws(rng), 9)))
    macs, parameters = sorted(cost.macs for cost in costs)[4], sorted(cost.parameters for cost in costs)[5]
    pool = pool_of(*FAMILIES[family], f"search.max_macs={macs}", f"search.max_parameters={parameters}")
    first, second, *drawn = islice(pool.draws(rng), 4)
    nearby = list(pool.neighbours(first, rng))
    assert nearby
    for genotype in (first, second, *drawn, *nearby[:3]):
        cost = pool.space.cost(genotype)
        assert cost == pool.cost(genotype)
        assert cost.macs <= macs
        assert cost.parameters <= parameters
    assert {len(set(pool.picks(near)) - set(pool.picks(first))) for near in nearby} == {1}
    assert set(pool.picks(pool.crossed(first, second, rng))) <= {*pool.picks(first), *pool.picks(second)}


def test_a_budget_that_even_draws_never_meet_still_gives_many_cells():
    free = pool_of("darts_cifar10")
    cheapest = free.search_space.derive(-free.space.cost_table(free.decisions).macs.astype(float))
    budget = round(1.1 * free.cost(cheapest).macs)
    assert min(free.cost(cell).macs for cell in islice(free.draws(Random(0)), 300)) > budget
    pool = pool_of("darts_cifar10", f"search.max_macs={budget}", "search.max_skips=1")
    cells = list(islice(pool.draws(Random(0)), 30))
    assert len(set(cells)) == 30
    assert all(
        pool.cost(cell).macs <= budget and [op for op, _ in cell.normal].count("skip_connect") <= 1 for cell in cells
    )


def test_draws_are_even():
    pool = pool_of("darts_cifar10")
    cells = [next(pool.draws(Random(seed))) for seed in range(300)]
    ops = Counter(op for cell in cells for op, _ in cell.normal + cell.reduce)
    sources = Counter(source for cell in cells for _, source in cell.normal[6:] + cell.reduce[6:])
    assert list(ops.values()) == pytest.approx([4800 / 7] * 7, rel=0.12)
    assert list(sources.values()) == pytest.approx([1200 / 5] * 5, rel=0.15)


def test_a_small_space_is_drawn_whole_and_once():
    assert len(list(pool_of(*FAMILIES["small"]).draws(Random(0)))) == 2 * 3 * 2


def test_macro_has_as_many_distinct_networks_as_its_authors_count():
    space = space_of(resolved("macro_cifar10"))
    assert len({space.identity(nas.load_genotype("".join(own))) for own in product("012", repeat=8)}) == 3969


def test_nb201_cells_of_one_identity_compute_one_function():
    space, x = space_of(resolved("nb201_cifar10")), np.random.RandomState(0).randn(3)
    functions = {
        "none": lambda x: 0 * x,
        "skip_connect": lambda x: x,
        "nor_conv_1x1": np.sin,
        "nor_conv_3x3": np.arctan,
    }
    outputs = defaultdict(set)
    for ops in product(functions, repeat=6):
        nodes = [x, 0 * x, 0 * x, 0 * x]
        for op, (source, target) in zip(ops, EDGES, strict=True):
            nodes[target] = nodes[target] + functions[op](nodes[source])
        outputs[space.identity(cell := Nb201Genotype(ops))].add(tuple(nodes[3].round(9) + 0))
        assert space.is_connected(cell) == nodes[3].any()
    assert all(len(own) == 1 for own in outputs.values())
    assert len({formula for formula, _ in outputs}) == len(set.union(*outputs.values()))


def test_the_order_of_a_nodes_edges_makes_no_other_cell():
    space, cell = space_of(resolved("darts_cifar10")), nas.load_genotype("darts_v2")
    swapped, moved = (
        nas.Genotype([cell.normal[i] for i in order], cell.normal_concat, cell.reduce, cell.reduce_concat)
        for order in ([1, 0, 2, 3, 5, 4, 6, 7], [4, 5, 2, 3, 0, 1, 6, 7])
    )
    assert space.identity(swapped) == space.identity(cell) != space.identity(moved)


def test_what_the_space_cannot_give_is_not_in_its_pool():
    pool, cell = pool_of("darts_cifar10"), nas.load_genotype("darts_v2")
    assert cell in pool
    assert cell not in pool_of("darts_cifar10", "search.nodes=5")
    assert nas.Genotype(cell.normal, [5], cell.reduce, [5]) not in pool
    assert [name for name in ("nasnet", "o_darts", "22212220") if nas.load_genotype(name) in pool] == []


@pytest.mark.parametrize("pool_norm", [True, False])
def test_a_supernets_pools_can_go_without_bn(pool_norm):
    space = space_of(
        resolved("quickstart", f"search.pool_norm={pool_norm}", "search.space=[max_pool_3x3, avg_pool_3x3]")
    )
    edge = space.supernet(space.decisions()).cells[0].edges[-1]
    assert any(isinstance(module, torch.nn.BatchNorm2d) for module in edge.modules()) == pool_norm
