import itertools

import numpy as np
import pytest
import torch
from support import CPU, TINY, random_batch, resolved

import nas
from nas.ops import SPACES
from nas.searching.budget import Budget, ExpectedCost
from nas.searching.derivation import derive_genotype, op_scores
from nas.searching.oneshot.searcher import Searcher
from nas.spaces.darts.supernet import cell_edges

OPS = SPACES["full"]


def cost_of(genotype, budget):
    total = budget.base.copy()
    for kind, cell in enumerate((genotype.normal, genotype.reduce)):
        for position, (op, source) in enumerate(cell):
            total += budget.edges[kind, cell_edges(budget.nodes).index((position // 2, source)), budget.ops.index(op)]
    return total


def with_limits(budget, macs=np.inf, parameters=np.inf):
    return Budget(np.array([macs, parameters]), budget.base, budget.edges, budget.ops, budget.nodes)


@pytest.fixture(scope="module")
def mobile():
    return Budget.of(resolved("pc_darts_circle_imagenet", "search.max_macs=600e6"), OPS)


@pytest.mark.parametrize(
    "changes", [("pc_darts_circle_imagenet",), ("quickstart", "data.image_size=[27, 45]", "model.cells=5")]
)
def test_the_expected_cost_at_one_hot_alpha_is_the_real_cost(changes):
    budget = Budget.of(resolved(*changes, "search.max_macs=1"), OPS)
    for seed in range(3):
        genotype = derive_genotype(np.random.RandomState(seed).rand(2, 14, len(OPS)), OPS, 4)
        alpha = torch.zeros(2, 14, len(OPS), dtype=torch.float64)
        alpha[..., OPS.index("none")] = 100
        for kind, cell in enumerate((genotype.normal, genotype.reduce)):
            for position, (op, source) in enumerate(cell):
                alpha[kind, cell_edges(4).index((position // 2, source)), OPS.index(op)] = 200
        real = nas.cost(changes[0], changes[1:], genotype=genotype)
        assert ExpectedCost(budget, alpha)(alpha, None).tolist() == pytest.approx(
            [real["macs"], real["parameters"]], rel=1e-12
        )
        assert cost_of(genotype, budget).tolist() == [real["macs"], real["parameters"]]


@pytest.mark.parametrize("ops", [OPS, ("skip_connect", "sep_conv_3x3", "opt_sep_conv_5x5", "dil_conv_5x5")])
def test_budgets_hold_and_are_refused_only_when_they_must_be(mobile, ops):
    costs = mobile.edges[:, :, [OPS.index(op) for op in ops]]
    unlimited = Budget(mobile.limits, mobile.base, costs, ops, 4)
    cheapest = cost_of(derive_genotype(-costs[..., 0], ops, 4), unlimited)
    random, outcomes = np.random.RandomState(0), set()
    for trial in range(90):
        scores = op_scores(torch.tensor(random.randn(2, 14, len(ops))), torch.tensor(random.randn(2, 14)), 4)
        usual = derive_genotype(scores, ops, 4)
        limits = np.floor(cheapest + random.uniform(-0.2, 1.3, 2) * (cost_of(usual, unlimited) - cheapest))
        limits[[[], [0], [1]][trial % 3]] = np.inf
        if (limits < cheapest).any():
            with pytest.raises(nas.InputError, match="No cell fits"):
                derive_genotype(scores, ops, 4, budget=with_limits(unlimited, *limits))
            outcomes.add("refused")
            continue
        genotype = derive_genotype(scores, ops, 4, budget=with_limits(unlimited, *limits))
        assert (cost_of(genotype, unlimited) <= limits).all()
        assert (genotype == usual) == (cost_of(usual, unlimited) <= limits).all()
        outcomes.add(genotype == usual)
    assert outcomes == {"refused", True, False}


def test_the_cell_within_a_budget_and_a_cap_is_the_best_there_is():
    ops, random = ("skip_connect", "avg_pool_3x3", "dil_conv_3x3", "sep_conv_5x5"), np.random.RandomState(1)
    budget = Budget.of(resolved("quickstart", "search.nodes=1", "search.max_macs=1"), ops)
    cells = [
        nas.Genotype(normal=[(a, 0), (b, 1)], normal_concat=[2], reduce=[(c, 0), (d, 1)], reduce_concat=[2])
        for a, b, c, d in itertools.product(ops, repeat=4)
    ]
    for cap in (0, 1, 2) * 8:
        scores = random.rand(2, 2, 4)
        limit = random.choice([cost_of(cell, budget)[0] for cell in cells])

        def total(cell, scores=scores):
            return sum(
                scores[k, source, ops.index(op)]
                for k, edges in enumerate((cell.normal, cell.reduce))
                for op, source in edges
            )

        allowed = [
            c for c in cells if cost_of(c, budget)[0] <= limit and [op for op, _ in c.normal].count(ops[0]) <= cap
        ]
        found = derive_genotype(scores, ops, 1, cap, with_limits(budget, limit))
        assert total(found) == pytest.approx(max(map(total, allowed)))


def test_the_penalty_lowers_the_expected_cost_only_while_it_is_over():
    def expected_after_steps(*changes):
        config = resolved("quickstart", "search.nodes=1", "search.arch_lr=0.1", "search.budget_weight=100", *changes)
        searcher, batch = Searcher(config, CPU), random_batch(config)
        for _ in range(5):
            searcher.step(batch, batch, 0.01)
        return searcher.expected_cost(searcher.architecture.alpha, searcher.architecture.beta)[0].item()

    free = expected_after_steps("search.max_macs=1e5", "search.budget_weight=0")
    assert expected_after_steps("search.max_macs=1e9") == free
    assert expected_after_steps("search.max_macs=1e5") < 0.9 * free


def test_a_search_reports_its_cost_and_keeps_to_its_budget(cli, tmp_path):
    assert (
        "No cell fits"
        in cli("search", "quickstart", *TINY, "search.max_macs=10", "--out", tmp_path / "no", status=2).err
    )
    assert not (tmp_path / "no").exists()
    output = cli("search", "quickstart", *TINY, "search.max_parameters=1700", "--out", tmp_path)
    cost = nas.cost(tmp_path)
    assert (
        cost["parameters"]
        <= 1700
        < nas.cost(tmp_path, genotype=nas.derive(tmp_path, ["search.max_parameters=null"]))["parameters"]
    )
    assert f"{cost['parameters']:,} parameters and {cost['macs']:,} MACs" in output.err
