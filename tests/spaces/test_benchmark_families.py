"""NAS-Bench-201 and NAS-Bench-Macro: their strings, their networks and their published costs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_ran, distance, resolved
from torch import nn

import nas
from nas.engine import FusedEngine
from nas.ops import OpContext
from nas.spaces.families import space_of
from nas.spaces.mobile.blocks import Block, Place

CELL = "|avg_pool_3x3~0|+|nor_conv_1x1~0|skip_connect~1|+|nor_conv_1x1~0|skip_connect~1|skip_connect~2|"
OTHER = "|nor_conv_3x3~0|+|none~0|avg_pool_3x3~1|+|skip_connect~0|nor_conv_1x1~1|nor_conv_3x3~2|"


@pytest.mark.parametrize(
    ("recipe", "text", "parameters", "macs"),
    [
        ("nb201_cifar10", CELL, 129_306, 15_647_360),
        ("nb201_cifar10", "|none~0|+|none~0|none~1|+|none~0|none~1|none~2|", 73_306, 7_783_040),
        ("macro_cifar10", "00000000", 387_882, 7_713_280),
        ("macro_cifar10", "00000001", 791_594, 14_115_328),
        ("macro_cifar10", "11111111", 1_588_874, 53_246_464),
        ("macro_cifar10", "22212220", 1_985_514, 85_164_544),
    ],
)
def test_costs_are_the_benchmarks(recipe, text, parameters, macs, cli):
    assert cli("cost", recipe, "--genotype", text).out == f"parameters: {parameters}\nmacs: {macs}\n"
    assert nas.cost(recipe, [f"model.genotype={text}"]) == {"parameters": parameters, "macs": macs}


def test_the_mobile_recipe_holds_mobilenet_v2():
    """With its stages, the chain has torchvision's parameters."""
    from torchvision.models import mobilenet_v2

    rows = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    stages = [
        {"channels": 16, "block": "mb1_3x3"},
        *(dict(zip(("channels", "blocks", "stride"), r, strict=True)) for r in rows),
    ]
    cost = nas.cost("mobile_imagenet", {"model.stages": stages}, genotype=",".join(["mb6_3x3"] * 16))
    assert cost == {"parameters": sum(weight.numel() for weight in mobilenet_v2().parameters()), "macs": 300_774_272}


def weights_of(recipe, text):
    """A network, and its convolutions' weights in the order in which they were built."""
    network = space_of(resolved(recipe)).network(nas.load_genotype(text)).double()
    return network, iter([layer.weight for layer in network.modules() if isinstance(layer, nn.Conv2d)])


def norm(x):
    return F.batch_norm(x, None, None, training=True)


def test_the_nb201_network_written_out():
    (network, weights), images = weights_of("nb201_cifar10", OTHER), torch.randn(2, 3, 32, 32).double()

    def unit(x, stride=1):
        weight = next(weights)
        return norm(F.conv2d(x.relu(), weight, None, stride, weight.shape[-1] // 2))

    x = norm(F.conv2d(images, next(weights), padding=1))
    for stage in range(3):
        if stage:
            x = unit(unit(x, 2)) + F.conv2d(F.avg_pool2d(x, 2), next(weights))
        for _ in range(5):
            first = unit(x)
            x = x + unit(first) + unit(F.avg_pool2d(first, 3, 1, 1, count_include_pad=False))
    assert distance(network(images), network.classifier(norm(x).relu().mean((2, 3)))) < 1e-9


def test_the_macro_network_written_out():
    (network, weights), images = weights_of("macro_cifar10", "12001202"), torch.randn(2, 3, 32, 32).double()

    def unit(x, stride=1):
        weight = next(weights)
        return norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2, groups=x.shape[1] // weight.shape[1]))

    x = unit(images).relu()
    for choice, stride in zip("12001202", (2, 1, 2, 1, 1, 2, 1, 1), strict=True):
        if choice != "0":
            x = unit(unit(unit(x).relu(), stride).relu()) + (x if stride == 1 else 0)
        elif stride == 2:
            x = unit(x, 2)
    assert distance(network(images), network.classifier(unit(x).relu().mean((2, 3)))) < 1e-9


@settings(max_examples=120)
@given(
    name=st.from_regex(r"\A(skip_connect|mb[136]_(circle_|opt_)?(3x3|5x5|9x9))\Z"),
    widths=st.sampled_from([(2, 2), (5, 5), (3, 8), (12, 7), (17, 17), (10, 24)]),
    stride=st.integers(1, 2),
    size=st.tuples(st.integers(1, 13), st.integers(1, 19)),
)
def test_the_cpu_kernels_run_any_mobile_block(name, widths, stride, size):
    place, results = Place(*widths, stride), []
    for engine in (fused := FusedEngine("cpp"), lambda block, x, _: block(x)):
        torch.manual_seed(0)
        block, x = Block([name], place, OpContext()).double(), torch.randn(3, widths[0], *size).double()
        for weight in block.parameters():
            nn.init.normal_(weight)
        output = engine(block, x.requires_grad_(), None)
        gradients = torch.autograd.grad(output, [x, *block.parameters()], torch.randn(output.shape).double())
        with torch.no_grad():
            results.append([output, gradients, engine(block.eval(), x, None), block.state_dict()])
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)
    assert_ran(fused, "torch" if name == "skip_connect" and place.keeps_shape else "cpp")


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (f"  {CELL}\r\n", CELL),
        (f'"{CELL}"', CELL),
        (CELL.replace("+", " +\n").replace("nor_conv_1x1~0|skip_connect~1|+", "skip_connect~1|nor_conv_1x1~0|+"), CELL),
        (
            "|none~0|+|skip_connect~1|none~0|+|none~0|none~1|none~2|",
            "|none~0|+|none~0|skip_connect~1|+|none~0|none~1|none~2|",
        ),
        ("00120000\n", "00120000"),
        ("skip_connect, mb3_3x3,\nmb6_5x5", "012"),
        ("mb3_circle_5x5 mb1_opt_3x3", "mb3_circle_5x5,mb1_opt_3x3"),
        ('{"family": "mobile", "text": "012"}', "012"),
    ],
)
def test_strings_are_read_from_text_and_files(written, text, tmp_path):
    (tmp_path / "cell.txt").write_text(written, encoding="utf-8-sig")
    assert nas.load_genotype(written).text == nas.load_genotype(tmp_path / "cell.txt").text == text


def test_leading_zeros_survive_a_config(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: macro_cifar10\nmodel: {genotype: 00000001}")
    assert nas.cost(tmp_path / "mine.yaml")["parameters"] == 791_594


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["genotype", "|none~0|+|none~0|none~1|"], "has 3 nodes"),
        (["genotype", CELL.replace("~2", "~3")], "Node 3 is"),
        (["genotype", CELL.replace("skip_connect~1|+", "+")], "Node 2 is"),
        (["genotype", '{"family": "mobile", "text": "12",}'], "not valid JSON"),
        (["genotype", '{"family": "mobil", "text": "12"}'], "Did you mean 'mobile'"),
        (["doctor", "--compile", "sm_90", "nb201_cifar10"], "no kernels to compile"),
        (["genotype", "22312220"], "has a 3"),
        (["genotype", "mb3_3x5,mb3_3x3"], "Unknown block 'mb3_3x5'"),
        (["genotype", "1" * 1001], "limit"),
        (["genotype", '{"family": "mobile", "text": 12}'], "in quotes"),
        (["genotype", '{"family": "mobile", "text": "12", "version": 9}'], "Upgrade"),
        (["cost", "nb201_cifar10", "--genotype", CELL.replace("avg", "mean")], "Did you mean"),
        (["cost", "macro_cifar10", "--genotype", "121"], "has 8 blocks to choose"),
        (["cost", "macro_cifar10", "--genotype", CELL], "model.family=nb201"),
        (["cost", "darts_cifar10", "--genotype", "22212220"], "model.family=mobile"),
        (["cost", "nb201_cifar10"], "no genotype"),
        (["cost", "darts_cifar10", "model.kernel=circular"], "hand-designed"),
        (["search", "darts_cifar10", "model.family=nb210"], "Did you mean 'nb201'"),
        (["search", "nb201_cifar10", "search.space=macro"], "Unknown search.space"),
        (["search", "macro_cifar10", "search.space=[sep_conv_3x3]"], "Unknown block"),
        (["search", "macro_cifar10", "model.stages=[{chanels: 8}]"], "stage 1 'channels'"),
        (["search", "macro_cifar10", "model.stages=[{channels: 8, stride: 3}]"], "stage 1 'stride'"),
        (["search", "macro_cifar10", "model.stages=[]"], "1 to 1,000 blocks"),
        (["search", "macro_cifar10", "model.stages=[{channels: 8, block: mb1_3x3}]"], "Leave at least one"),
        (["search", "macro_cifar10", "data.name=fashion_mnist", "search.max_macs=1e3"], "No network fits"),
    ],
)
def test_mistakes_are_explained(command, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in cli(*command, status=2).err


def test_a_cell_without_a_path_is_warned_of():
    space = space_of(resolved("nb201_cifar10"))
    assert "No path" in space.collapse_warning(
        nas.load_genotype("|none~0|+|none~0|nor_conv_3x3~1|+|none~0|none~1|nor_conv_3x3~2|")
    )
    assert space.collapse_warning(nas.load_genotype(OTHER)) is None


def test_a_plugin_cannot_take_a_built_in_ops_name():
    before = nas.cost("nb201_cifar10", genotype=CELL)
    with pytest.raises(nas.InputError, match="built-in"):
        nas.register_op("nor_conv_1x1")(lambda channels, stride, context: nn.MaxPool2d(1, stride))
    assert nas.cost("nb201_cifar10", genotype=CELL) == before


@pytest.mark.parametrize("wrapping", ["```json\n{}\n```\n", "// the best\n{}\n"])
@pytest.mark.parametrize("written", ["02212220", '{"family": "mobile", "text": "02212220"}'])
def test_fences_and_comments_are_passed_over(wrapping, written):
    assert nas.load_genotype(wrapping.format(written)).text == "02212220"
