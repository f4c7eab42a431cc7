import math

import pytest
from support import CPU, random_batch, reference, searcher_for, trainer_for

import nas
from nas.config import recipe_names
from nas.data.catalog import NAMED_SETS, with_facts

# Parameters and MACs. A recipe without a genotype takes DARTS V2 or a stand-in, and `folder` CIFAR-10's shape.
COSTS = {
    "auto": (294_794, 19_887_392),
    "cifar10_cpu": (129_706, 6_352_384),
    "darts_cifar10": (3_349_342, 528_359_040),
    "darts_circle_cifar10": (3_349_342, 528_359_040),
    "darts_circle_transfer_imagenet": (4_531_648, 493_728_384),
    "darts_first_order_cifar10": (3_169_414, 500_987_520),
    "densenet_cifar10": (769_162, 287_929_692),
    "densenet_cifar100": (800_032, 287_960_472),
    "drnas_cifar10": (3_349_342, 528_359_040),
    "drnas_nb201_cifar10": (802_426, 113_951_360),
    "folder": (529_474, 92_495_616),
    "gdas_nb201_cifar10": (802_426, 113_951_360),
    "kernels_small": (13_190, 1_646_560),
    "macro_cifar10": (2_932_586, 105_660_928),
    "mobile_imagenet": (4_684_776, 472_620_800),
    "nb201_cifar10": (802_426, 113_951_360),
    "o_darts_cifar10": (2_918_094, 508_208_384),
    "o_darts_imagenet": (4_257_577, 519_056_640),
    "o_resnet_cifar10": (204_093, 40_388_080),
    "o_resnet_imagenet40": (450_603, 63_350_500),
    "o_resnet_internal_norm_cifar10": (208_967, 40_388_080),
    "o_resnet_spatial_cifar10": (208_513, 41_826_992),
    "p_darts_cifar10": (3_349_342, 528_359_040),
    "pc_darts_cifar10": (3_634_678, 556_670_592),
    "pc_darts_circle_cifar10": (3_545_470, 559_877_760),
    "pc_darts_circle_imagenet": (5_491_744, 589_746_432),
    "pc_darts_circle_transfer_imagenet": (4_994_080, 559_377_408),
    "pc_darts_circle_v2_imagenet": (5_698_336, 629_711_616),
    "pc_darts_imagenet": (5_342_464, 581_627_328),
    "quickstart": (25_706, 2_555_264),
    "resnet_cifar10": (269_722, 40_551_040),
    "resnet_cifar100": (275_572, 40_556_800),
    "resnet_imagenet": (11_689_512, 1_814_073_344),
    "resnet_imagenet40": (334_072, 63_424_000),
    "wrn_cifar10": (36_479_194, 5_243_328_768),
    "wrn_cifar100": (36_536_884, 5_243_386_368),
}
STAND_INS = {
    "auto": "32px,nor_conv_3x3-w32-d2,nor_conv_3x3-w64-d2,nor_conv_3x3-w128-d2",
    "macro_cifar10": "22222222",
    "mobile_imagenet": ",".join(["mb6_3x3"] * 21),
    "nb201_cifar10": "|nor_conv_3x3~0|+|nor_conv_3x3~0|avg_pool_3x3~1|+|skip_connect~0|nor_conv_3x3~1|skip_connect~2|",
}
STAND_INS |= dict.fromkeys(["drnas_nb201_cifar10", "gdas_nb201_cifar10"], STAND_INS["nb201_cifar10"])


def load(name, *changes):
    config = nas.load_config(name, changes)
    source = config.model.genotype or STAND_INS.get(name, "darts_v2" if config.model.family == "cells" else None)
    genotype = source and nas.load_genotype(source)
    return with_facts(config, NAMED_SETS.get(config.data.name, NAMED_SETS["cifar10"])), genotype


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipes_cost_is_pinned(name):
    config, genotype = load(name)
    assert tuple(nas.cost(config, genotype=genotype).values()) == COSTS[name]


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_takes_a_step(name):
    depth = {"resnet_imagenet": 18, "resnet_cifar": 8}.get(nas.load_config(name).model.family, 10)
    shrunk = ["data.image_size=16", "model.cells=3", "model.channels=6", f"model.depth={depth}"]
    config, genotype = load(
        name,
        *shrunk,
        "search.cells=3",
        "search.nodes=1",
        *["search.space=[skip_connect, mb1_3x3]"] * ("mobile" in name),
        *["search.strategy=gradient"] * (name == "auto"),  # for a supernet
    )
    batch, trainer = random_batch(config), trainer_for(config, genotype, CPU)
    steps = [(trainer.weights.values, lambda: trainer.step(batch, 0, 1))]
    if genotype:
        searcher = searcher_for(config, CPU)
        steps.append((searcher.architecture.values, lambda: searcher.step(batch, batch, 0.1)))
    for values, step in steps:
        before = values.clone()
        assert math.isfinite(step().sum())
        assert values.isfinite().all()
        assert not values.equal(before)


@pytest.mark.parametrize(("name", "original"), [("o_darts_cifar10", 0), ("o_darts_imagenet", 2)])
def test_o_darts_is_the_widest_within_the_originals_macs(name, original):
    limit, width = reference("published")["darts_v2"]["costs"][original]["macs"], nas.load_config(name).model.channels
    macs = [nas.cost(name, {"model.channels": width + extra})["macs"] for extra in (0, 1, 2)]
    assert macs[0] <= limit < min(macs[1:])


@pytest.mark.parametrize(
    ("depth", "resnet", "o_resnet"),
    [
        (20, (0.270, 0.04055), (0.206, 0.04054)),
        (32, (0.464, 0.06886), (0.352, 0.06760)),
        (56, (0.853, 0.12548), (0.643, 0.12180)),
        (110, (1.728, 0.25289), (1.298, 0.24370)),
    ],
)
def test_the_recipes_give_the_published_table_5(depth, resnet, o_resnet):
    plain, optimal = (nas.cost(name, [f"model.depth={depth}"]) for name in ("resnet_cifar10", "o_resnet_cifar10"))
    assert plain["parameters"] / 1e6 == pytest.approx(resnet[0], abs=0.001)
    assert plain["macs"] / 1e9 == pytest.approx(resnet[1], abs=0.00001)
    assert (optimal["parameters"] / 1e6, optimal["macs"] / 1e9) == pytest.approx(o_resnet, rel=0.015)


@pytest.mark.parametrize(("key", "value"), [("lr", 0.02), ("weight_decay", 1e-4), ("optimizer", "adamw")])
@pytest.mark.parametrize("recipe", ["folder", "cifar10_cpu"])
def test_setting_one_key_of_the_optimiser_changes_no_other(recipe, key, value):
    assert dict(nas.load_config(recipe, {f"train.{key}": value}).train) == dict(nas.load_config(recipe).train) | {
        key: value
    }


def test_only_our_own_recipes_settle_bn():
    settling = {name for name in recipe_names() if nas.load_config(name).train.settle_bn}
    assert settling == {"quickstart", "cifar10_cpu", "folder", "auto"}
