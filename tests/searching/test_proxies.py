"""The zero-cost proxies, each against a slow and plain answer, and `nas score`."""

import copy
import json
import math
import random
import re
import runpy
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import NAS, ROOT, draw, run_process
from torch import nn
from torch.utils.data import TensorDataset

import nas
from nas.data.opening import open_data
from nas.data.splits import Split
from nas.searching.proxies import BUILT_IN, ProxyScorer, activations, combined, rank_ensemble, registry
from nas.searching.proxies.activations import nwot, swap
from nas.searching.proxies.az_nas import az_nas
from nas.searching.proxies.gradients import jacov, synflow, zico
from nas.searching.proxies.live_branches import run_live_branches
from nas.searching.proxies.specimen import Specimen
from nas.spaces.families import space_of
from nas.spaces.module import space as module_space

MANUAL = ROOT / "docs" / "extending.md"
CELL = "|nor_conv_3x3~0|+|none~0|skip_connect~1|+|skip_connect~0|nor_conv_1x1~1|avg_pool_3x3~2|"
POOLS = "|avg_pool_3x3~0|+|none~0|none~1|+|none~0|avg_pool_3x3~1|none~2|"
DISCONNECTED = "|nor_conv_3x3~0|+|none~0|none~1|+|none~0|none~1|nor_conv_3x3~2|"
SMALL = ("device=cpu", "data.name=fashion_mnist", "data.limit=20", "data.mean=0.3", "data.std=0.3")
NB201 = ("nb201_cifar10", *SMALL, "model.cells=3", "model.channels=4")


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    monkeypatch.setattr(registry, "_PROXIES", registry.registered_proxies())
    before = set(module_space.FAMILIES)
    yield
    for name in module_space.FAMILIES.keys() - before:
        del module_space.FAMILIES[name]


def specimen(network, images, blocks=()):
    space = SimpleNamespace(feature_blocks=lambda _: list(blocks), cost=lambda _: SimpleNamespace(macs=7))
    return Specimen(network, images.clone(), torch.arange(len(images)) % 3, space, None)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def chain(relu=F.relu):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), Calling(relu)),
        *(nn.Conv2d(4, 3, 3, 2, 1), nn.BatchNorm2d(3), Calling(relu)),
        *(nn.Flatten(), nn.Linear(27, 3)),
    )


def pictures(count):
    return draw("pictures", (count, 2, 5, 5)).float()


@torch.no_grad()
def signs(network, images):
    """For each image, whether each unit that enters one of the chain's ReLUs is positive."""
    return torch.cat([network[:end](images).flatten(1) > 0 for end in (2, 5)], dim=1).tolist()


def own_data(count=12, size=(9, 7)):
    images = torch.randint(256, (count, 3, *size), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return TensorDataset(images, torch.arange(count) % 3)


@cache
def opened():
    return open_data(nas.load_config(NB201[0], NB201[1:]), torch.device("cpu"))


def scorer(seed=0, positions=slice(None)):
    config, data = opened()
    split = data.splits["train"]
    return ProxyScorer(space_of(config), data, Split(split.source, split.indices[positions]), seed)


# Each proxy


@pytest.mark.parametrize(
    "relu",
    [
        *(F.relu, F.relu_, F.relu6, torch.relu, torch.Tensor.relu, torch.Tensor.relu_),
        *(nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.ReLU6(inplace=True)),
    ],
)
def test_nwot_counts_the_units_on_which_two_images_agree(relu):
    network, images = chain(relu), pictures(6)
    codes = signs(network, images)
    kernel = [[sum(a == b for a, b in zip(first, second, strict=True)) for second in codes] for first in codes]
    for layout in (torch.contiguous_format, torch.channels_last):
        assert nwot(specimen(network, images.to(memory_format=layout))) == pytest.approx(np.log(np.linalg.det(kernel)))


@pytest.mark.parametrize("with_bytes", [False, True])
def test_nwot_by_hand(with_bytes, monkeypatch):
    monkeypatch.setattr(activations, "_HAS_FAST_BYTE_PRODUCTS", with_bytes)
    images = torch.tensor([[1.0, 2, -1, 0], [3, -1, -2, -1]])  # they agree on 3 of 4 units
    assert nwot(specimen(nn.ReLU(), images)) == pytest.approx(math.log(4 * 4 - 3 * 3))
    assert nwot(specimen(nn.ReLU(), images[:, 1:2])) == 0


@pytest.mark.parametrize(
    ("cell", "live_relus"),
    [
        ("|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|none~1|none~2|", 0),  # they lead nowhere
        ("|none~0|+|none~0|nor_conv_1x1~1|+|nor_conv_3x3~0|none~1|nor_conv_1x1~2|", 1),  # two start from zeros
        (CELL, 2),
    ],
)
def test_only_relus_on_a_path_through_the_cell_count(cell, live_relus):
    network, images = space_of(opened()[0]).network(nas.load_genotype(cell)), draw("image", (1, 1, 8, 8)).float()
    units = [4 * 8 * 8, 8 * 4 * 4, 16 * 2 * 2]  # of each stage's maps
    outside_cells = units[0] + 2 * units[1] + 2 * units[2]
    # One image agrees with itself on every unit.
    assert nwot(specimen(network, images)) == pytest.approx(math.log(outside_cells + live_relus * sum(units)))
    assert torch.allclose(run_live_branches(network, images), network(images), atol=1e-5)


def test_swap_counts_the_distinct_patterns_of_standard_normal_weights():
    network, images = chain(), pictures(6)
    score = swap(specimen(network, images))
    assert score == len(set(zip(*signs(network, images), strict=True)))
    assert 20 < score < 64
    assert float(network[3].weight.detach().std()) == pytest.approx(1, abs=0.2)
    assert not network[3].bias.any()


@pytest.mark.parametrize("relu", [nn.ReLU(inplace=True), nn.ReLU6(), Calling(F.relu6)])
def test_synflow_by_hand(relu):
    first, last = nn.Conv2d(1, 2, 1, bias=False), nn.Linear(2, 1)
    first.weight.data, last.weight.data = torch.tensor([-7.0, 8]).view(2, 1, 1, 1), torch.tensor([[2.0, -3]])
    network = nn.Sequential(first, nn.BatchNorm2d(2), relu, nn.Flatten(), last)
    # Each of the two layers carries all of the flow.
    assert synflow(specimen(network, torch.zeros(1, 1, 1, 1))) == pytest.approx(math.log(2 * (7 * 2 + 8 * 3)))


def test_synflow_goes_beyond_float32():
    network = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(5)))
    for layer in network:
        nn.init.constant_(layer.weight, -(2.0**40))
    assert synflow(specimen(network, torch.zeros(1, 1))) == pytest.approx(math.log(5 * 2.0**200))


def test_jacov_against_finite_differences():
    network, images = chain().double(), pictures(4).double()
    steps = 1e-6 * torch.eye(images.numel(), dtype=torch.float64).view(-1, *images.shape)
    with torch.no_grad():
        slopes = [float((network(images + step) - network(images - step)).sum()) / 2e-6 for step in steps]
    eigenvalues = np.linalg.eigvals(np.corrcoef(np.reshape(slopes, (4, -1))))
    expected = -sum(np.log(value + 1e-5) + 1 / (value + 1e-5) for value in eigenvalues)
    assert jacov(specimen(network, images)) == pytest.approx(expected, rel=1e-6)


def test_zico_against_a_loop_over_the_weights():
    network, images = chain().double(), pictures(8).double()
    network[1].bias.data[0] = -100  # a dead channel, whose weights' gradients have no deviation
    network[0].idle = nn.Linear(2, 2).double()
    gradients = []
    for half in (slice(4), slice(4, 8)):
        own = copy.deepcopy(network)
        F.cross_entropy(own(images[half]), (torch.arange(8) % 3)[half]).backward()
        gradients.append([own[layer].weight.grad.flatten().tolist() for layer in (0, 3, 7)])
    layers = [list(zip(*layer, strict=True)) for layer in zip(*gradients, strict=True)]
    assert any(np.std(pair) == 0 for pair in layers[0])
    sums = [sum(np.abs(pair).mean() / np.std(pair) for pair in layer if np.std(pair)) for layer in layers]
    assert zico(specimen(network, images)) == pytest.approx(np.log(sums).sum())


def az_nas_of(*functions, side=16):
    torch.manual_seed(0)
    blocks = [nn.Identity(), *map(Calling, functions)]
    return az_nas(specimen(nn.Sequential(*blocks), torch.zeros(1, 2, side, side), blocks))


def entropy(*variances):
    return -sum(variance / sum(variances) * math.log(variance / sum(variances)) for variance in variances)


def test_az_nas_of_blocks_whose_spectra_are_known():
    """White noise is shifted and stretched by (3, 1), and then by (0.5, 0.25) in place."""
    first, second = torch.tensor([3.0, 1]).view(2, 1, 1), torch.tensor([0.5, 0.25]).view(2, 1, 1)
    parts = az_nas_of(lambda x: x * first + 5, lambda x: x.mul_(second))
    entropies = entropy(1, 1), entropy(9, 1), entropy(1.5**2, 0.25**2)
    assert parts.expressivity == pytest.approx(sum(entropies), abs=0.02)
    assert parts.progressivity == pytest.approx(entropies[1] - entropies[0], abs=0.02)
    assert parts.trainability == pytest.approx(((2 - 3 - 1 / 3) + (2 - 0.5 - 1 / 0.5)) / 2, abs=0.01)
    assert parts.complexity == 7


@pytest.mark.parametrize("side", [16, 7])
def test_az_nas_follows_a_gradient_through_downsampling(side):
    assert az_nas_of(lambda x: 4 * x[:, :, ::2, ::2], side=side).trainability == pytest.approx(2 - 4 - 1 / 4, abs=0.15)


def test_az_nas_sinks_a_block_that_does_nothing():
    parts = az_nas_of(lambda x: 2 * x, lambda x: x)
    assert parts.trainability == -math.inf
    assert parts.progressivity == pytest.approx(0, abs=1e-6)


def test_az_nas_draws_he_weights():
    conv = nn.Conv2d(2, 200, 3)
    torch.manual_seed(0)
    az_nas(specimen(conv, pictures(1), [conv]))
    assert float(conv.weight.std()) == pytest.approx(math.sqrt(2 / 18), rel=0.05)


def test_ranks_by_hand():
    scores = np.array([[5.0, 1], [-np.inf, np.nan], [5, 30], [9, 2]])
    ranks = [(2.5, 2), (1, 1), (2.5, 4), (4, 3)]
    expected = [math.log(first / 4) + math.log(second / 4) for first, second in ranks]
    assert rank_ensemble(scores) == pytest.approx(expected)
    assert combined(scores) == pytest.approx([expected[0], -math.inf, *expected[2:]])
    assert combined(scores[:, :1]).tolist() == [5, -math.inf, 5, 9]


# The scorer


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_score_follows_from_the_seed_alone_and_leaves_the_generators(name):
    cell, used = nas.load_genotype(CELL), scorer()
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = scorer().measure(name, cell)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    torch.rand(1)
    with torch.inference_mode():
        used.measure(name, nas.load_genotype(POOLS))
        assert used.measure(name, cell) == first
    assert scorer(seed=1).measure(name, cell) != first
    assert used.measure(name, nas.load_genotype(DISCONNECTED)) == [-math.inf] * (4 if name == "az_nas" else 1)


def test_a_proxy_gets_its_own_copy_of_the_splits_distinct_images():
    seen = []

    @nas.register_proxy("vandal", batch_size=5)
    def vandal(network, images, labels):
        seen.append((images.clone(), labels.tolist(), network.training))
        return images.zero_().view(-1).sum() + labels.zero_().sum()

    few, cell = scorer(positions=[3, 8, 3, 11]), nas.load_genotype(CELL)
    assert few.measure("vandal", cell) == few.measure("vandal", cell) == scorer().measure("vandal", cell) == [0]
    source, indices = few.split.source, np.unique(few.split.indices)
    expected = (source.images[indices] / 255 - 0.3) / 0.3
    for images, labels, is_training in seen[:2]:
        order = [int((expected - image).abs().flatten(1).amax(1).argmin()) for image in images]
        assert sorted(order) == [0, 1, 2] and torch.allclose(images, expected[order], atol=1e-6)
        assert labels == source.labels[indices][order].tolist() and is_training
    assert len(seen[2][0]) == 5


@pytest.mark.parametrize(
    ("recipe", "settings", "genotype"),
    [
        ("quickstart", ["model.channels=4"], "pc_darts_circle_cifar10"),
        ("quickstart", ["model.channels=4", "model.stem=large"], "o_darts"),
        ("nb201_cifar10", ["model.cells=3", "model.channels=4"], CELL),
        ("macro_cifar10", ["model.stages=[{channels: 8, blocks: 3, stride: 2}]", "model.head_channels=8"], "102"),
        ("resnet_cifar10", ["model.depth=8"], None),
        ("densenet_cifar10", ["model.depth=10", "model.growth=4"], None),
    ],
)
def test_every_family_has_every_score(recipe, settings, genotype):
    config = nas.load_config(recipe, [*settings, "data.name=custom"])
    config, data = open_data(config, torch.device("cpu"), datasets=(own_data(size=(19, 14)),))
    family = ProxyScorer(space_of(config), data, data.splits["train"], 0)
    parts = {name: family.measure(name, genotype and nas.load_genotype(genotype)) for name in BUILT_IN}
    assert {name: own for name, own in parts.items() if not np.isfinite(own).all()} == {}
    assert parts["az_nas"][3] == family.space.cost(genotype and nas.load_genotype(genotype)).macs


class Own(nn.Module):
    """It works in place, even on its input, and has dropout, frozen and idle weights, and a `view`."""

    def __init__(self, classes, channels):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(channels, 6, 3).requires_grad_(False), nn.BatchNorm2d(6))
        self.activation = nas.Choice("activation", {"relu": nn.ReLU6(inplace=True), "tanh": nn.Tanh()})
        self.second, self.idle = nn.Conv2d(6, 4, 3), nn.Conv2d(1, 1, 1)
        self.out = nn.Sequential(nn.Dropout(0.2), nn.LazyLinear(classes))

    def forward(self, x):
        x = self.second(self.activation(self.first(x.add_(1))))
        return self.out(x.view(len(x), -1))


def test_a_network_of_ones_own():
    nas.register_network("own")(Own)

    def score(activation, *settings):
        settings = ["model.family=own", "device=cpu", *settings]
        return nas.score("folder", settings, genotypes=f"own:activation={activation}", datasets=(own_data(),))[0]

    first = score("relu", "search.proxies=null")
    assert list(first) == ["text", *BUILT_IN] and None not in first.values()
    assert score("relu", "search.proxies=null") == first
    assert None not in score("tanh", "search.proxies=[synflow,jacov,zico,az_nas]").values()
    for name in ("nwot", "swap"):
        with pytest.raises(nas.InputError, match=f"'{name}' reads a network's ReLUs, and own:activation=tanh has none"):
            score("tanh", f"search.proxies={name}")


@pytest.mark.parametrize("factor", [0.0, math.nan])
def test_a_broken_network_fails_without_an_error(factor, monkeypatch):
    broken = scorer()

    def network(genotype):
        built = space_of(opened()[0]).network(genotype)
        built.stem.append(Calling(lambda x: x * factor))
        return built

    monkeypatch.setattr(broken.space, "network", network)
    monkeypatch.setattr(broken.space, "cost", scorer().space.cost)
    firsts = {name: broken.measure(name, nas.load_genotype(CELL))[0] for name in BUILT_IN}
    assert firsts.pop("swap") == 1  # no unit ever fires
    assert firsts == dict.fromkeys(firsts, -math.inf)


# The command


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_command_scores_every_genotype(cli):
    rows = strict_json(cli("score", *NB201, "--genotype", CELL, POOLS, DISCONNECTED, "--json").out)
    assert [list(row) for row in rows] == [["text", *BUILT_IN, "ensemble"]] * 3
    assert [row.pop("text") for row in rows] == [CELL, POOLS, DISCONNECTED]
    assert set(rows[2].values()) == {None}
    assert all(rows[0][name] > rows[1][name] for name in ("nwot", "synflow", "zico", "ensemble"))
    assert rows[0]["jacov"] == scorer(opened()[0].seed).measure("jacov", nas.load_genotype(CELL))[0]
    ranks = [2.5 + np.sign(rows[0][name] - rows[1][name]) / 2 for name in BUILT_IN]
    assert rows[0]["ensemble"] == pytest.approx(sum(math.log(rank / 3) for rank in ranks))


@pytest.mark.parametrize(
    "words",
    [
        [*NB201, "--genotype", CELL, "--genotype", POOLS, "--genotype", DISCONNECTED],
        [*NB201, f"--genotype={CELL}", POOLS, "--genotype", DISCONNECTED],
        [NB201[0], "--genotype", CELL, POOLS, DISCONNECTED, *NB201[1:]],
        ["--genotype", CELL, *NB201, "--genotype", POOLS, DISCONNECTED],
    ],
)
def test_the_ways_to_give_genotypes(words, cli):
    header, _, *rows = cli("score", *words, "search.proxies=synflow").out.replace("\\|", "!").splitlines()
    assert header.replace("|", "").split() == ["genotype", "synflow"]
    assert [row.split()[1].replace("!", "|") for row in rows] == [CELL, POOLS, DISCONNECTED]
    assert ["failed" in row for row in rows] == [False, False, True]


def test_the_table_calls_a_genotype_by_its_name(cli):
    table = cli("score", "quickstart", *SMALL, "search.proxies=synflow", "--genotype", "darts_v2").out
    assert table.splitlines()[2].startswith("| darts_v2 |")


def test_only_training_images_are_scored():
    def score(*datasets):
        return nas.score("resnet_cifar10", ["model.depth=8", "search.proxies=nwot"], datasets=datasets)

    images, labels = own_data().tensors
    negatives = TensorDataset(255 - images, labels)
    darker = TensorDataset(images // 2, labels)
    assert score(own_data(), darker) == score(own_data(), negatives) != score(negatives, darker)


def test_the_manuals_proxy_works_as_a_plugin(tmp_path):
    (tmp_path / "mine.py").write_text(re.search(r"## Proxies.*?```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    words = [*NB201, "search.proxies=[grad_norm,synflow]", "--genotype", CELL, "--json", "--plugin", "mine.py"]
    (row,) = strict_json(run_process(*NAS, "score", *words, cwd=tmp_path).stdout)
    assert list(row) == ["text", "grad_norm", "synflow"] and row["grad_norm"] > 0


def test_the_list_describes_each_proxy(cli):
    @nas.register_proxy("mine")
    def mine(network, images, labels):
        """One line.

        And more.
        """

    nas.register_proxy("plain")(lambda network, images, labels: 0)
    lines = [line.split(maxsplit=1) for line in cli("list", "proxies").out.splitlines()[1:]]
    assert [name for name, _ in lines[:6]] == list(BUILT_IN)
    assert lines[6:] == [["mine", "One line."], ["plain"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["search.proxies=nwott", "--genotype", CELL], "Did you mean 'nwot'"),
        (["search.proxies=[]", "--genotype", CELL], "search.proxies is empty"),
        (["--genotype", CELL, "darts_v2"], "of the family cells"),
        ([], "Pass --genotype"),
        (["--name", "first"], "Give that file"),
        (["search.proxies=logits", "--genotype", CELL], "one number, but returned a tensor of shape (20, 10)"),
        (["search.proxies=silent", "--genotype", CELL], "one number, but returned None"),
    ],
)
def test_bad_input(words, message, cli):
    nas.register_proxy("logits")(lambda network, images, labels: network(images))
    nas.register_proxy("silent")(lambda network, images, labels: None)
    assert message in cli("score", *NB201, *words, status=2).err


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("nwot", {}, "built-in"), ("text", {}, "built-in"), (len, {}, "a name"), ("mine", {"batch_size": 0}, "above 0")],
)
def test_a_bad_registration(name, options, message):
    with pytest.raises(nas.InputError, match=message):
        nas.register_proxy(name, **options)


def test_the_correlation_script(tmp_path, monkeypatch, capsys):
    """Synflow and NASWOT grow with the convolutions, and so do these accuracies."""
    table = tmp_path / "table.csv"
    table.write_text(f"arch,cifar10_test\n{POOLS},60\n{CELL},90\n{DISCONNECTED},10\n")
    monkeypatch.setattr("sys.argv", ["script", str(table), *NB201[1:], "search.proxies=[nwot,synflow,jacov]"])
    runpy.run_path(str(ROOT / "scripts" / "proxy_correlation.py"), run_name="__main__")
    rows = {name: values[:2] for name, *values in map(str.split, capsys.readouterr().out.splitlines()[1:])}
    assert list(rows) == ["nwot", "synflow", "jacov", "ensemble"]
    assert rows["nwot"] == rows["synflow"] == rows["ensemble"] == ["1.000", "1.000"]
