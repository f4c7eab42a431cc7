"""Users' own networks."""

import json
import pickle
from collections import OrderedDict
from xml.etree import ElementTree

import pytest
import torch
import user_networks
from safetensors.torch import load_file
from support import NAS, ROOT, TINY, distance, for_family, for_strategy, metrics, resolved, run_process
from torch import nn
from torch.utils.checkpoint import checkpoint

import nas
from nas.ops.plan import Mixing
from nas.runtime.loop import run_stage
from nas.spaces.module.choice import choices_in, decided, options_by_name
from nas.spaces.module.supernet import ChoiceSupernet
from nas.workflows.doctoring import _jobs

BRIEF = [*TINY, "search.epochs=1", "train.epochs=1"]


def registered(build):
    nas.register_network("mine")(build)
    return list(for_family("mine", BRIEF))


def around(*layers):
    return lambda classes, channels: nn.Sequential(
        nn.Conv2d(channels, 4, 3, 4), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes)
    )


def test_the_search_finds_the_option_that_lets_the_image_through(tmp_path):
    class Blind(nn.Module):
        def forward(self, x):
            return 3 * torch.randn_like(x)

    def build(classes, channels):
        choice = nas.Choice("eyes", {"blind": Blind(), "open": nn.Identity(), "shut": Blind()})
        return nn.Sequential(choice, nn.Flatten(), nn.Linear(784, classes))

    changes = ["data.limit=400", "search.epochs=2", "search.lr=0.003", "search.batch_size=16"]
    nas.search("quickstart", [*registered(build), *changes], out=tmp_path)
    assert nas.load_genotype(tmp_path).choices == {"eyes": "open"}


def test_the_derived_model_holds_no_trace_of_choice(tmp_path):
    nas.train(
        "quickstart",
        for_family("small", BRIEF),
        genotype="small:size=5,activation=tanh,last%20layer=none",
        out=tmp_path,
    )
    model = nas.load_model(tmp_path)
    assert type(model) is user_networks.Small
    assert [layer.kernel_size for layer in model.middle] == [(5, 5), (5, 5)]
    assert not model.middle[0].weight.equal(model.middle[1].weight)
    assert b"nas." not in pickle.dumps(model)
    assert "middle.0.weight" in model.state_dict()


def test_nested_shared_and_outermost_choices_are_all_replaced():
    inner = nas.Choice("inner", {"a": nn.Linear(2, 2), "b": nn.Tanh()})
    network = nas.Choice("outer", {"x": nn.ReLU(), "y": nn.Sequential(inner, nn.Sigmoid(), inner)})
    assert options_by_name(network) == {"outer": ("x", "y"), "inner": ("a", "b")}
    first, _, last = derived = decided(network, {"outer": "y", "inner": "a"})
    assert (type(first), first is last, first is inner.options[0], choices_in(derived)) == (nn.Linear, True, False, [])


def test_an_option_that_works_in_place_does_not_spoil_the_others():
    choice, x = nas.Choice("c", {"relu": nn.ReLU(inplace=True), "same": nn.Identity()}), torch.tensor([-2.0, 2.0])
    choice.weights = {"relu": torch.tensor(0.25), "same": torch.tensor(0.75)}
    assert [choice(x).tolist() for _ in range(3)] == [[-1.5, 2.0]] * 3


def test_shared_places_may_list_their_options_in_any_order(tmp_path):
    class Times(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return x * self.factor

    network = nn.Sequential(nas.Choice("c", {2: Times(2), 3: Times(3)}), nas.Choice("c", {3: Times(3), 2: Times(2)}))
    assert ChoiceSupernet(network, options_by_name(network))(torch.ones(()), [Mixing(torch.tensor([[0.0, 1.0]]))]) == 9


@pytest.mark.parametrize("command", ["run", "train", "study"])
def test_a_network_without_choices_simply_trains(command, tmp_path, cli):
    cli(
        command,
        "darts_cifar10",
        *for_family("fixed", BRIEF),
        "data.name=fashion_mnist",
        "study.seeds=1",
        "--out",
        tmp_path,
    )
    assert json.loads((tmp_path / "result.json").read_text())["parameters"] == 40 + 170
    assert not (tmp_path / "genotype.json").exists()


def test_the_model_that_the_user_holds_is_left_alone(tmp_path):
    model = around(nas.Choice("c", user_networks.convolutions(4, 4)))(10, 1)
    before = pickle.dumps(model.state_dict()["0.weight"].tolist())
    nas.run("quickstart", registered(lambda classes, channels: model), out=tmp_path)
    assert pickle.dumps(model.state_dict()["0.weight"].tolist()) == before


def test_a_run_folder_never_loads_its_network_by_itself(tmp_path):
    plugin = ROOT / "tests" / "user_networks.py"
    run_process(*NAS, "run", "quickstart", *for_family("small", BRIEF), f"plugins=[{plugin}]", "--out", tmp_path)
    assert "--plugin" in run_process(*NAS, "evaluate", tmp_path, status=2).stderr
    run_process(*NAS, "report", tmp_path)


def twice(first, second):
    return around(nas.Choice("c", first), nas.Choice("c", second))


@pytest.mark.parametrize(
    ("build", "changes", "message"),
    [
        (around(nas.Choice("c", {"a": nn.Identity(), "b": nn.AdaptiveAvgPool2d(1)})), [], "'b' gives \\(2, 4, 1, 1\\)"),
        (twice({"a": nn.Tanh()}, {"b": nn.Tanh()}), [], "share the choice 'c'"),
        (lambda classes, channels: around()(1000, channels), [], "gives \\(2, 1000\\)"),
        (lambda classes, channels: around()(classes, 3), [], "data.channels"),
        (lambda classes, channels: None, [], "must return a module"),
        (lambda classes, channels: nn.Flatten(), [], "no weights"),
        (around(), [], "nothing to search"),
        (user_networks.Small, ["search.methods=[darts_minus]"], "what a skip is"),
        (user_networks.Small, ["search.max_skips=1"], "what a skip is"),
        (user_networks.Small, ["search.max_parameters=10"], "No network fits"),
        (user_networks.Small, ["runtime.ranks=2"], "in no plugin"),
        (around(nas.Choice("c", {"a": nas.Choice("d", {"b": nn.Tanh()})})), ["search.max_macs=1e9"], "inside others"),
    ],
)
def test_a_network_that_cannot_be_searched_is_refused(build, changes, message, tmp_path):
    with pytest.raises(nas.InputError, match=message):
        nas.search("quickstart", [*registered(build), *changes], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"size": 3, "activation": "tanh"}, "no option for 'last layer'"),
        ({"size": 7}, "no option '7'"),
        ({"sise": 3}, "Did you mean 'size'"),
        ({"size": [3]}, "printable"),
    ],
)
def test_a_genotype_that_does_not_fit_is_refused(choices, message):
    with pytest.raises(nas.InputError, match=message):
        nas.cost("quickstart", ["model.family=small"], genotype={"family": "small", "choices": choices})


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: nas.Choice("c", [nn.Tanh()]),
        lambda: nas.Choice("c", {}),
        lambda: nas.Choice("c", {"a": torch.tanh}),
        lambda: nas.Choice("", {"a": nn.Tanh()}),
        lambda: nas.Choice("c", {1: nn.Tanh(), "1": nn.Tanh()}),
        lambda: nas.register_network("mobile"),
        lambda: nas.register_network(user_networks.fixed),
        lambda: nas.register_network("mine")(nn.Tanh()),
        lambda: nas.with_kernel_choices(nn.Conv2d(2, 2, 1)),
    ],
)
def test_mistaken_calls_are_refused(mistake):
    with pytest.raises(nas.InputError):
        mistake()


def test_names_stay_text_in_diagrams_and_pages(tmp_path):
    name = '<b>"\\N&amp;|{'
    nas.run("quickstart", registered(around(nas.Choice(name, {"<i>": nn.Tanh()}))), out=tmp_path)
    picture = ElementTree.parse(tmp_path / "cells/choices.svg")
    assert [text.text for text in picture.iter("{http://www.w3.org/2000/svg}text")] == [name, "<i>"]
    assert '<b>"' not in (tmp_path / "report.html").read_text()
    assert nas.load_genotype(nas.load_genotype(tmp_path).text).choices == {name: "<i>"}


def test_kernel_choices_keep_the_function_and_offer_each_kind():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 5, padding="same", groups=32)),
        nn.Conv2d(32, 8, 3),
    )
    nn.init.normal_(model[0].weight)
    searchable, x = nas.with_kernel_choices(model, where=lambda name, layer: name != "3"), torch.randn(8, 16, 12, 12)
    assert options_by_name(searchable) == {"0": ("square", "circular", "optimal"), "2": ("square", "circular")}
    assert searchable(x).equal(model(x))
    square, circular, optimal = searchable[0].options
    assert distance(circular(x), square(x)) < 1e-5
    assert distance(optimal(x), square(x)) < 0.9
    assert choices_in(model) == []


def test_a_network_that_fixes_its_batch_size_is_told_how_to_export(tmp_path):
    class Counting(nn.Module):
        def forward(self, x):
            return x.reshape(len(x), 4, -1, 1)

    nas.train("quickstart", registered(around(Counting())), out=tmp_path)
    with pytest.raises(nas.InputError, match=r"x.shape\[0\] for len"):
        nas.export(tmp_path, "pt2")


def test_a_layer_called_auxiliary_is_counted():
    def build(classes, channels):
        return nn.Sequential(OrderedDict(flat=nn.Flatten(), auxiliary=nn.Linear(784, classes)))

    assert nas.cost("quickstart", registered(build)) == {"parameters": 7850, "macs": 7840}


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", 5 * torch.randn(4, 1, 1), persistent=False)

    def forward(self, x):
        return x * self.scale


@pytest.mark.parametrize("brief", [[], ["train.trial_epochs=1"]])
def test_a_random_tensor_outside_the_checkpoint_is_the_same_when_loaded(brief, tmp_path):
    nas.train("quickstart", [*registered(lambda *task: around(Projection())(*task)), *brief], out=tmp_path)
    assert nas.evaluate(tmp_path)["loss"] == pytest.approx(metrics(tmp_path)[-1]["test_loss"], rel=1e-5)


def test_fine_tuning_never_draws_it_anew(tmp_path, cli):
    settings = registered(lambda *task: around(Projection())(*task))
    nas.train("quickstart", [*settings, "seed=1"], out=tmp_path / "source")
    command = ["train", "quickstart", *settings, f"train.init_from={tmp_path / 'source'}", "--out", tmp_path / "run"]
    assert "'1.scale' is random" in cli(*command, status=2).err
    cli(*command, "seed=1")
    assert nas.load_model(tmp_path / "run")[1].scale.equal(nas.load_model(tmp_path / "source")[1].scale)


def test_it_is_the_same_in_every_rung_and_in_a_retraining_from_the_trial(tmp_path, monkeypatch):
    def build(*task):
        return nas.with_kernel_choices(around(Projection(), nn.Conv2d(4, 4, 3))(*task))

    def watched(stage, *others):
        scales.extend(layer.scale for layer in stage.trainer.network.modules() if isinstance(layer, Projection))
        run_stage(stage, *others)

    scales = []
    monkeypatch.setattr("nas.trials.trial.run_stage", watched)
    trials = ["search.strategy=random", "search.trials=3", "search.trial_epochs=3", "train.from_trial=true"]
    nas.run("quickstart", for_strategy(*registered(build), *trials), out=tmp_path)
    scales += [layer.scale for layer in nas.load_model(tmp_path).modules() if isinstance(layer, Projection)]
    assert len(scales) == 3 + 2 + 1 + 1 and all(scale.equal(scales[0]) for scale in scales)


def test_tied_weights_stay_tied_and_are_exported(tmp_path):
    model = around(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3))(10, 1)
    model[2].weight = model[1].weight
    result = nas.run("quickstart", registered(lambda *task: nas.with_kernel_choices(model)), out=tmp_path)
    assert list(nas.load_genotype(result["run"]).choices) == ["0"]
    tensors = load_file(nas.export(tmp_path, "safetensors"))
    assert tensors["1.weight"].equal(tensors["2.weight"])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_network_with_weight_norm_is_searched(tmp_path):
    def build(*task):
        return nas.with_kernel_choices(around(nn.utils.weight_norm(nn.Conv2d(4, 4, 3)))(*task))

    nas.run("quickstart", registered(build), out=tmp_path)
    assert nas.evaluate(tmp_path)["loss"] == pytest.approx(metrics(tmp_path)[-1]["test_loss"], rel=1e-5)


def test_an_infinite_mask_is_not_divergence(tmp_path):
    layer = nn.Identity()
    layer.register_buffer("mask", torch.tensor([0, -torch.inf]))
    nas.train("quickstart", registered(around(layer)), out=tmp_path)
    assert nas.load_model(tmp_path)[1].mask.tolist() == [0, -torch.inf]


class Reentrant(nn.Tanh):
    def forward(self, x):
        return checkpoint(torch.tanh, x, use_reentrant=True)


class WithNotes(nn.Tanh):
    def get_extra_state(self):
        return {"note": 1}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("layer", "message"), [(Reentrant, "use_reentrant"), (WithNotes, "1._extra_state")])
def test_a_network_that_cannot_be_trained_is_refused(layer, message, tmp_path):
    with pytest.raises(nas.InputError, match=message):
        nas.train("quickstart", registered(around(layer())), out=tmp_path)


def test_a_choice_that_is_never_called_is_named(cli, tmp_path):
    layer = nn.Identity()
    layer.spare = nas.Choice("idle", {"a": nn.Tanh(), "b": nn.ReLU()})
    assert "arbitrary: idle." in cli("search", "quickstart", *registered(around(layer)), "--out", tmp_path).err


def test_doctor_borrows_a_recipe_and_needs_a_plugin():
    jobs = _jobs(resolved("darts_cifar10", "model.family=nb201", "search.space=nb201"))
    assert [job.genotype.family for job in jobs[1:]] == ["nb201", "nb201"]
    with pytest.raises(nas.InputError, match="only in a plugin"):
        nas.doctor("quickstart", registered(user_networks.Small))


def test_a_choice_answers_for_its_layers_sizes_but_not_its_weights():
    choice = nas.with_kernel_choices(nn.Conv2d(4, 6, 3, 2))
    assert (choice.out_channels, choice.stride, hasattr(choice, "weight")) == (6, (2, 2), False)


def test_a_budget_is_refused_where_middle_options_share_weights(tmp_path):
    shared = nn.Conv2d(4, 4, 1)
    choices = [nas.Choice(name, {"a": nn.Tanh(), "b": shared, "c": nn.ReLU()}) for name in "xy"]
    with pytest.raises(nas.InputError, match="share weights"):
        nas.search("quickstart", [*registered(around(*choices)), "search.max_parameters=1e6"], out=tmp_path)


@pytest.mark.slow
def test_doctor_checks_a_network_with_nothing_to_search():
    checks = nas.doctor("resnet_cifar10", ["model.depth=8", "train.batch_size=4", "device=cpu"])["checks"]
    assert [(check["stage"], check["backend"], check["problem"]) for check in checks] == [
        ("train", "torch", None),
        ("score", "torch", None),
    ]
