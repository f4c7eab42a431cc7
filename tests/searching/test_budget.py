import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import CPU, TINY, cell_scores, random_batch, resolved, searcher_for

import nas
from nas.ops import OP_LISTS
from nas.searching.oneshot.expected_cost import ExpectedCost
from nas.searching.search_space import SearchSpace
from nas.spaces.decisions import Pick
from nas.spaces.derivation import best_picks
from nas.spaces.families import space_of

OPS = OP_LISTS["full"]


def with_budgets(recipe, *changes, ops=OPS):
    both = ["search.max_macs=1", "search.max_parameters=1", f"search.space=[{', '.join(ops)}]"]
    return SearchSpace(space_of(resolved(recipe, *changes, *both)))


def cost_of(picks, search_space):
    return np.array([budget.used(picks) for budget in search_space.budgets])


def limited(search_space, limits):
    return [
        replace(own, most=int(most)) for own, most in zip(search_space.limits, limits, strict=True) if most < np.inf
    ]


@pytest.mark.parametrize(
    "changes", [("pc_darts_circle_imagenet",), ("quickstart", "data.image_size=[27, 45]", "model.cells=5")]
)
def test_the_expected_cost_at_one_hot_alpha_is_the_real_cost(changes):
    search_space = with_budgets(*changes)
    for seed in range(3):
        picks = best_picks(np.random.RandomState(seed).rand(2, 14, len(OPS)), search_space.decisions)
        alpha = torch.zeros(2, 14, len(OPS), dtype=torch.float64)
        alpha[..., OPS.index("none")] = 100
        for pick in picks:
            alpha[pick] = 200
        real = nas.cost(changes[0], changes[1:], genotype=search_space.space.genotype_of(picks, search_space.decisions))
        expected = ExpectedCost(search_space.budgets, search_space.decisions, alpha)(alpha, None)
        assert expected.tolist() == pytest.approx([real["macs"], real["parameters"]], rel=1e-12)
        assert cost_of(picks, search_space).tolist() == [real["macs"], real["parameters"]]


@pytest.mark.parametrize("ops", [OPS, ("skip_connect", "sep_conv_3x3", "opt_sep_conv_5x5", "dil_conv_5x5")])
def test_budgets_hold_and_are_refused_only_when_they_must_be(ops, capfd):
    search_space = with_budgets("pc_darts_circle_imagenet", ops=ops)
    decisions = search_space.decisions
    cheapest = cost_of(best_picks(-search_space.budgets[0].amounts, decisions), search_space)
    random, outcomes = np.random.RandomState(0), set()
    for trial in range(90):
        scores = cell_scores(torch.tensor(random.randn(2, 14, len(ops))), torch.tensor(random.randn(2, 14)), 4)
        usual = best_picks(scores, decisions)
        limits = np.floor(cheapest + random.uniform(-0.2, 1.3, 2) * (cost_of(usual, search_space) - cheapest))
        limits[[[], [0], [1]][trial % 3]] = np.inf
        if (limits < cheapest).any():
            with pytest.raises(nas.InputError, match="No cell fits"):
                best_picks(scores, decisions, limited(search_space, limits))
            outcomes.add("refused")
            continue
        picks = best_picks(scores, decisions, limited(search_space, limits))
        assert (cost_of(picks, search_space) <= limits).all()
        assert (picks == usual) == (cost_of(usual, search_space) <= limits).all()
        outcomes.add(picks == usual)
    assert outcomes == {"refused", True, False}
    assert capfd.readouterr().out == ""  # the solver must not print into a command's JSON


def test_the_cell_within_both_budgets_and_a_cap_is_the_best_there_is():
    ops, random = ("skip_connect", "avg_pool_3x3", "dil_conv_3x3", "sep_conv_5x5"), np.random.RandomState(1)
    search_space = with_budgets("quickstart", "search.nodes=1", "search.max_skips=0", ops=ops)
    cells = [
        [Pick(place // 2, place % 2, column) for place, column in enumerate(columns)]
        for columns in itertools.product(range(4), repeat=4)
    ]
    for trial, cap in enumerate((0, 1, 2) * 16):
        scores = 0.25 + random.rand(2, 2, 4) * (1e-6 if trial % 4 == 0 else 1)  # as early in a search
        macs, parameters = (cost_of(cells[random.randint(256)], search_space)[unit] - trial % 2 for unit in (0, 1))
        allowed = [
            cell
            for cell in cells
            if (cost_of(cell, search_space) <= (macs, parameters)).all()
            and [pick.column for pick in cell[:2]].count(0) <= cap
        ]
        if not allowed:
            with pytest.raises(nas.InputError, match="No cell fits"):
                best_picks(scores, search_space.decisions, limited(search_space, (macs, parameters, cap)))
            continue
        best = max(allowed, key=lambda cell: sum(scores[pick] for pick in cell))
        assert (
            sorted(best_picks(scores, search_space.decisions, limited(search_space, (macs, parameters, cap)))) == best
        )


def test_the_penalty_lowers_the_expected_cost_only_while_it_is_over():
    def expected_after_steps(*changes):
        config = resolved("quickstart", "search.nodes=1", "search.arch_lr=0.1", "search.budget_weight=100", *changes)
        searcher, batch = searcher_for(config, CPU), random_batch(config)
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
