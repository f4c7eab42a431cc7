import itertools
from random import Random

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from family_cases import config_of, settings
from support import candidates, distance, for_strategy, stored
from torch import nn

import nas
from nas.costs.counting import count_cost
from nas.layers.tracing import as_onnx
from nas.layers.whitening import Whitening
from nas.searching.latency import table, timing
from nas.searching.pool import Pool
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.spaces.stack.genotype import OPS, StackGenotype, Stage

OPEN = ("search.strategy=random", "search.resolutions=[8, 16]", "search.widths=[4, 6, 10]", "search.depths=[1, 3]")
TWO_STAGES = "search.first_guess=16px,nor_conv_3x3-w6-d1,nor_conv_3x3-w8-d3"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("32px", "1 to 16 stages"),
        ("32px" + ",nor_conv_3x3-w8-d1" * 17, "1 to 16 stages"),
        ("1px,nor_conv_3x3-w8-d1", "resolution is from 2"),
        ("32px,nor_conv_3x3-w99999-d1", "width is from 2 to 8,192"),
        ("32px,nor_conv_3x3-w8-d0", "depth is from 1"),
        ("32px,nor_conv_3x3-w8", "op, width and depth"),
        ("32px,nor_conv_3x4-w8-d1", "nor_conv_3x3"),
    ],
)
def test_a_bad_genotype_is_refused_with_its_fault(text, said):
    with pytest.raises(nas.InputError, match=said):
        nas.load_genotype(text)
    with pytest.raises(nas.InputError, match=f"search.first_guess: .*{said}"):
        nas.build_supernet("quickstart", settings("stack", f"search.first_guess={text}"))


@pytest.mark.parametrize("size", [[13, 18], [3, 200], [130, 130], [1, 1]])
@pytest.mark.parametrize("whiten", [True, False])
def test_the_worked_out_cost_is_the_counted_one(size, whiten):
    space, rng = space_of(config_of("stack", f"data.image_size={size}", f"model.whiten={whiten}")), Random(str(size))
    ops = rng.sample(list(OPS), len(OPS))
    for resolution, own in zip((5, 50, 128), (ops[:2], ops[2:5], ops[5:]), strict=True):
        genotype = StackGenotype(resolution, tuple(Stage(op, rng.randint(2, 30), rng.randint(1, 3)) for op in own))
        assert space.cost(genotype) == count_cost(space.network(genotype), space.task.input_shape)


def test_fitted_whitening_leaves_patches_uncorrelated_and_of_unit_variance():
    torch.manual_seed(0)
    images = F.conv2d(torch.randn(50, 6, 12, 12), torch.randn(3, 6, 2, 2))
    layer = Whitening(3, 16, 2, 1)
    before = layer(images)
    layer.fit(images)
    values = layer(images).transpose(0, 1).flatten(1)
    torch.testing.assert_close(values[:8], -values[8:])
    torch.testing.assert_close(values[:8] @ values[:8].T / values.shape[1], torch.eye(8), atol=1e-3, rtol=0)
    assert distance(before, layer(images)) > 0.1


def test_a_run_fits_the_stem_to_its_images_and_does_not_train_it(tmp_path):
    genotype = "28px,nor_conv_3x3-w4-d1"
    for epochs in (1, 2):
        nas.train(
            "quickstart", settings("stack", f"train.epochs={epochs}"), genotype=genotype, out=tmp_path / f"{epochs}"
        )
    first, second = (stored(tmp_path / name, "train")["weights/stem.conv.weight"] for name in "12")
    assert torch.equal(first, second)
    assert distance(first, nas.build_network("quickstart", settings("stack"), genotype=genotype).stem.conv.weight) > 0.1


def test_grey_images_go_through_in_the_fast_layout():
    network = nas.build_network("quickstart", settings("stack"), genotype="28px,nor_conv_3x3-w4-d2")
    assert network.stages[0](network.stem(torch.randn(2, 1, 28, 28))).is_contiguous(memory_format=torch.channels_last)


def test_open_sizes_are_drawn_evenly_and_kept_within_two_budgets():
    config = config_of("stack", *OPEN, TWO_STAGES, "search.space=[nor_conv_3x3, sep_conv_5x5]")
    stages = list(itertools.starmap(Stage, itertools.product(("nor_conv_3x3", "sep_conv_5x5"), (4, 6, 10), (1, 3))))
    every = [StackGenotype(side, pair) for side in (8, 16) for pair in itertools.product(stages, repeat=2)]
    costs, random = {genotype: space_of(config).cost(genotype) for genotype in every}, np.random.RandomState(0)
    assert set(Pool(SearchSpace(space_of(config))).draws(Random(0))) == set(every)
    for quantile in (0, 0.1, 0.6):
        macs, parameters = (
            int(np.quantile([getattr(c, key) for c in costs.values()], quantile)) for key in ("macs", "parameters")
        )
        allowed = {genotype for genotype, cost in costs.items() if cost.macs <= macs and cost.parameters <= parameters}
        limited = SearchSpace(space_of(config.updated({"search.max_macs": macs, "search.max_parameters": parameters})))
        assert set(Pool(limited).draws(Random(0))) == allowed
        assert {limited.derive(random.rand(*limited.decisions.shape)) for _ in range(5)} <= allowed
    least = min(cost.macs for cost in costs.values())
    with pytest.raises(nas.InputError, match=f"cheapest retrained networks have {least:,} MACs"):
        SearchSpace(space_of(config.updated({"search.max_macs": least - 1}))).check_limits()


def test_a_supernet_refuses_open_sizes_and_else_has_the_sizes_of_the_first_guess():
    with pytest.raises(nas.InputError, match="widths lists several sizes"):
        nas.build_supernet("quickstart", settings("stack", "search.widths=[4, 8]"))
    found = nas.build_supernet("quickstart", settings("stack", "search.strategy=random", TWO_STAGES)).genotype()
    assert (found.resolution, [stage[1:] for stage in found.stages]) == (16, [(6, 1), (8, 3)])


@pytest.mark.parametrize("strategy", ["random", "evolution", "guided"])
def test_each_strategy_searches_the_sizes_within_a_budget(strategy, tmp_path):
    search = [f"search.strategy={strategy}", "search.trials=4", "search.shortlist=6", "search.max_macs=40000"]
    search = for_strategy(*settings("stack", *OPEN, *search, "search.trial_epochs=1"))
    result = nas.search("quickstart", search, out=tmp_path)
    tried = [nas.load_genotype(line["text"]) for line in candidates(tmp_path)]
    assert len({(genotype.resolution, *(stage[1:] for stage in genotype.stages)) for genotype in tried}) > 1
    assert max(line["macs"] for line in [*candidates(tmp_path), result]) <= 40000


def test_a_network_that_shrinks_its_input_exports():
    space = space_of(config_of("stack", "data.image_size=[100, 131]"))
    network, images = space.network(nas.load_genotype("48px,sep_conv_3x3-w4-d1")).eval(), torch.randn(3, 1, 100, 131)
    (logits,) = onnxruntime.InferenceSession(as_onnx(network, images[:2])).run(None, {"images": images.numpy()})
    assert distance(logits, network(images)) < 1e-4


def test_latency_is_predicted_from_a_few_whole_networks(monkeypatch, tmp_path):
    def made_up_ms(module, shape, *_):
        """A MAC of a grouped convolution takes ten times as long."""
        spent = []
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                each = layer.weight[0].numel() * (1e-6 if layer.groups > 1 else 1e-7)
                layer.register_forward_hook(lambda _, __, y, each=each: spent.append(0.01 + each * y.numel()))
        module.eval()(torch.zeros(1, *shape))
        return 0.05 + sum(spent)

    monkeypatch.setattr(timing, "in_torch", made_up_ms)
    monkeypatch.setattr(timing, "milliseconds", lambda one_pass, seconds: one_pass)
    monkeypatch.setattr(table, "cache_folder", lambda: tmp_path)
    changes = ["search.strategy=random", "search.first_guess=null", "search.space=[nor_conv_3x3, sep_circle_conv_5x5]"]
    search_space = SearchSpace(space_of(config_of("stack", *changes, "search.max_latency_ms=0.6")))
    for genotype in itertools.islice(Pool(search_space).draws(Random(0)), 10):
        timed = made_up_ms(search_space.space.network(genotype), (1, 13, 18))
        assert timed == pytest.approx(search_space.predicted_ms(genotype), rel=0.25)
        assert search_space.predicted_ms(genotype) <= 0.6
