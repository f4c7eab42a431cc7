import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import user_ops  # noqa: F401
from support import CPU, ROOT, TINY, assert_same_bits, distance, metrics, random_batch, resolved

import nas
from nas.ops.plan import Mixing
from nas.searching.methods.against_collapse import HessianWatch
from nas.searching.oneshot.eigenvalue import largest_eigenvalue
from nas.searching.oneshot.perturbation import PerturbedSearcher
from nas.searching.oneshot.searcher import Searcher
from nas.searching.search_space import SearchSpace
from nas.spaces.advice import collapse_warning
from nas.spaces.families import space_of

SMALL = ("search.nodes=1", "search.channels=4", "data.image_size=8", "search.space=[none, skip_connect, dil_conv_3x3]")


def build(*changes, kind=Searcher):
    config = resolved("quickstart", *SMALL, *changes)
    searcher = kind(SearchSpace(space_of(config)), config.seed, CPU, *[torch.float64] * (kind is Searcher))
    searcher.architecture.values.copy_(torch.randn(len(searcher.architecture.values)))
    return searcher, random_batch(config, 6, dtype=searcher.progress.dtype)


def test_beta_darts_adds_the_gradient_of_logsumexp():
    (plain, batch), (searcher, _) = build(), build("search.methods=[beta_darts]")
    searcher.progress.fill_(0.4)
    added = searcher.architecture_gradient(batch, batch, 0.1)[0] - plain.architecture_gradient(batch, batch, 0.1)[0]
    alpha = searcher.architecture.alpha
    by_hand = 50 * 0.4 * alpha.softmax(-1) / 4  # two cells of two edges
    assert distance(added, torch.cat([by_hand.flatten(), torch.zeros(4)])) < 1e-12


def test_darts_minus_adds_a_fading_skip_that_derivation_ignores():
    searcher, _ = build("search.methods=[darts_minus]", "search.channel_divisor=1", "search.space=[none, dil_conv_3x3]")
    searcher.progress.fill_(0.25)
    weights, x = searcher.mixing()[0].ops[0], torch.randn(3, 4, 6, 6).double()
    edge = searcher.network.cells[0].edges[0]
    by_hand = searcher.architecture.alpha[0, 0].softmax(-1)[1] * edge.ops[1](x) + 0.75 * x
    assert distance(edge(x, weights), by_hand) < 1e-12
    assert searcher.network.cells[1].edges[0].ops[2](torch.randn(3, 8, 6, 6).double()).shape == (3, 8, 3, 3)
    assert searcher.genotype().ops == {"dil_conv_3x3"}


def test_dirichlet_draws_have_its_moments_and_their_gradient():
    searcher, _ = build("search.methods=[dirichlet]", "search.edge_normalization=false", "search.space=darts")
    assert "none" not in searcher.decisions.ops
    alpha = searcher.architecture.alpha
    draws = torch.stack([searcher.mixing()[0].ops[0] for _ in range(3000)])
    concentration = torch.where(alpha[0, 0] > 0, alpha[0, 0] + 1, alpha[0, 0].exp())
    mean = concentration / concentration.sum()
    assert distance(draws.mean(0), mean) < 0.05
    assert distance(draws.var(0), mean * (1 - mean) / (concentration.sum() + 1)) < 0.12
    sampled, exact = (torch.autograd.grad(value[0], alpha)[0] for value in (draws.mean(0), mean))
    assert distance(sampled, exact) < 0.1


def test_the_eigenvalue_is_that_of_the_full_hessian():
    searcher, batch = build()
    images, labels = batch.pieces[0][:2]
    edges = searcher.architecture.edge_weights().detach()

    def loss(alpha):
        mixing = list(map(Mixing, alpha.view(2, 2, 3).softmax(-1), edges))
        return F.cross_entropy(searcher.network(images, mixing), labels)

    hessian = torch.autograd.functional.hessian(loss, searcher.architecture.alpha.detach().flatten())
    found = largest_eigenvalue(lambda vector: searcher.hessian_product(batch, vector), torch.randn(12).double())
    assert found == pytest.approx(float(torch.linalg.eigvalsh(hessian)[-1]), rel=1e-3)


def test_the_largest_eigenvalue_is_not_the_largest_in_magnitude():
    spectrum = torch.cat([torch.linspace(-50, 1, 200), torch.tensor([3.0])])
    assert largest_eigenvalue(lambda vector: spectrum * vector, torch.ones(201)) == pytest.approx(3, rel=1e-3)


def test_the_hessian_stop_returns_to_four_readings_before():
    watch, history = HessianWatch(stop=True), []
    readings = iter([1, 1, 1, 1, 1, 1, 1.5, 2.2])  # their last averages of five are 1.1 and 1.34
    for epoch in range(16):
        result = watch.review(nas.SearchEpoch(epoch, epoch + 1, history, torch.zeros(1), lambda _: next(readings)))
        assert ("eigenvalue" in result) == (epoch % 2 == 1)
        assert ("chosen_epoch" in result) == (epoch == 15)
        history.append({"epoch": epoch, **result})
    assert result == pytest.approx({"eigenvalue": 2.2, "eigenvalue_average": 1.34, "chosen_epoch": 7})


def test_a_stopped_search_keeps_the_earlier_genotype(tmp_path):
    stop = "search.methods.hessian={stop: true, every: 1, lookback: 2, factor: 1e-6}"
    settings = [*TINY, *SMALL, "search.epochs=8", stop]
    for _ in range(2):  # the second finds it finished
        nas.search("quickstart", settings, out=tmp_path)
        assert [line.get("stopped") for line in metrics(tmp_path)] == [None, None, True]
    assert json.loads((tmp_path / "genotype.json").read_text())["epoch"] == 0
    assert nas.derive(tmp_path) == nas.derive(tmp_path, epoch=0) == nas.load_genotype(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        ["search.methods=[beta_darts, darts_minus]", "search.methods.hessian.every=1", "search.max_macs=1e5"],
        ["search.methods=[dirichlet]", "search.edge_normalization=false", "search.order=2"],
    ],
)
def test_methods_resume_exactly(changes, tmp_path, cli):
    command = ["search", "quickstart", *TINY, *SMALL, "search.epochs=3", *changes]
    cli(*command, "--out", tmp_path / "whole")
    for _ in range(3):
        cli(*command, "runtime.pause_after_epochs=1", "--out", tmp_path / "paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["search"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["search.methods=[dirichlet]"], "search.edge_normalization=false"),
        (["search.methods=[dirichlet, hessian]", "search.edge_normalization=false"], "second derivative"),
        (["search.methods=[beta_darts, dirichlet]", "search.edge_normalization=false"], "one of the two"),
        (["search.methods.hessian.stop=true"], "needs 10 epochs"),
        (["search.methods=[beta_dart]"], "Did you mean 'beta_darts'"),
        (["search.methods.beta_darts.wieght=1"], "Did you mean 'weight'"),
        (["search.methods.beta_darts.weight=-1"], "search.methods.beta_darts.weight"),
    ],
)
def test_senseless_methods_are_refused(changes, message, cli, tmp_path):
    assert message in cli("search", "quickstart", *changes, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


def test_a_users_method_derives_and_logs(tmp_path, cli):
    plugin = f"plugins={ROOT / 'tests' / 'user_ops.py'}"
    output = cli("search", "quickstart", *TINY, plugin, "search.methods.favour.column=3", "--out", tmp_path)
    assert nas.load_genotype(tmp_path).ops == {"skip_connect"}
    assert metrics(tmp_path)[-1]["alpha_norm"] > 0
    assert "collapsing" in output.err
    assert "beta_darts" in output.err

    capped = nas.load_genotype(cli("derive", tmp_path, "--max-skips", 1).out)
    assert [op for op, _ in capped.normal].count("skip_connect") == 1
    assert collapse_warning(capped.ops_by_kind()["normal"], "the cell's", "edges") is None


def test_derive_takes_any_epoch(finished_run, cli, tmp_path):
    for epoch in range(3):
        cli("derive", finished_run, "--epoch", epoch, "--out", tmp_path / "cell.json")
        assert nas.load_genotype(tmp_path / "cell.json") == nas.load_genotype(
            finished_run / "epochs" / f"00{epoch}.json"
        )
    assert "from 0 to 2" in cli("derive", finished_run, "--epoch", 3, status=2).err
    assert "search.space" in cli("derive", finished_run, "search.space=darts", status=2).err
    assert "own files" in cli("derive", finished_run, "--out", finished_run, status=2).err


def test_perturbation_zeroes_a_weight_without_renormalising():
    searcher, batch = build(kind=PerturbedSearcher)
    images, labels = batch.pieces[0][:2]
    ops = searcher.architecture.alpha.softmax(-1).detach()
    ops[1, 0, 2] = 0
    logits = searcher.network(images, list(map(Mixing, ops, searcher.architecture.edge_weights())))
    wrong, loss = searcher.damage_without(searcher.op_mask, (1, 0, 2), [batch])
    assert wrong == (logits.argmax(1) != labels).sum()
    assert loss == pytest.approx(F.cross_entropy(logits, labels, reduction="sum").item(), rel=1e-5)
    assert searcher.op_mask.all()


def test_perturbation_keeps_what_is_missed_most(finished_run, monkeypatch):
    need = np.random.RandomState(0).rand(2, 5, 12)
    monkeypatch.setattr(
        PerturbedSearcher,
        "damage_without",
        lambda _, mask, place, batches: (need[place] if len(place) == 3 else -place[1], 0),
    )
    ops = json.loads((finished_run / "genotype.json").read_text())["ops"]
    genotype = nas.derive(finished_run, perturb=True, tuning_epochs=0)
    for kind, cell in enumerate((genotype.normal, genotype.reduce)):
        # Node 1 has edges 2, 3 and 4, of which the last is missed least.
        expected = [(ops[1 + need[kind, edge, 1:].argmax()], edge % 2) for edge in range(4)]
        assert [sorted(cell[:2]), sorted(cell[2:])] == [sorted(expected[:2]), sorted(expected[2:])]


def test_derive_by_perturbation_is_repeatable_and_leaves_the_run_alone(tmp_path, cli):
    cli(
        "search",
        "quickstart",
        *TINY,
        "search.space=[none, skip_connect, max_pool_3x3, dil_conv_3x3]",
        "--out",
        tmp_path,
    )
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    first, second = (cli("derive", tmp_path, "--perturb", "--tuning-epochs", 1, "--max-skips", 0).out for _ in range(2))
    assert first == second
    assert "skip_connect" not in dict(nas.load_genotype(first).normal)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
