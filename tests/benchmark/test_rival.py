"""The compiled side of `nas bench`, as far as a CPU can tell what a card would make of it."""

import io
import json
from types import SimpleNamespace

import pytest
import torch
from support import CPU, distance, on, random_batch, resolved
from torch.utils._python_dispatch import TorchDispatchMode

import nas
from nas.benchmark import comparing, compiled
from nas.benchmark.baseline import TextbookSearch, TextbookTraining
from nas.benchmark.compiled import CompiledSearch, CompiledTraining
from nas.benchmark.sides import rival
from nas.jobs import Job
from nas.reporting.machine import bench_text
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.spaces.families import space_of

SMALL = ["search.cells=3", "search.nodes=1", "search.space=[skip_connect, dil_conv_3x3]", "search.batch_size=4"]
SMALL += ["model.cells=3", "model.channels=8", "train.batch_size=4", "data.image_size=8", "device=cpu"]
GENOTYPE = nas.load_genotype("pc_darts_circle_cifar10")


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("scaled", [False, True])
def test_its_search_is_the_textbooks(order, scaled):
    config, results = resolved("pc_darts_circle_cifar10", *SMALL, f"search.order={order}", "search.probe=1e-6"), []
    batches = [random_batch(config, 6, seed, torch.float64).pieces[0][:2] for seed in range(2)]
    torch.set_default_dtype(torch.float64)
    try:
        for kind, how in ((TextbookSearch, CPU.device), (CompiledSearch, CPU)):
            torch.manual_seed(0)
            search = kind(space_of(config), how)
            if scaled and kind is CompiledSearch:
                search.weights.scaler = torch.amp.GradScaler("cpu", init_scale=256)
            for _ in range(2):
                search.update_architecture(*batches)
                gradient = flat(tensor.grad for tensor in search.architecture)
                search.update_weights(batches[0])
            results.append([gradient, flat(search.architecture), flat(search.weights.tensors)])
    finally:
        torch.set_default_dtype(torch.float32)
    assert max(map(distance, *results)) < 1e-6


def test_its_retraining_is_the_textbooks():
    config, results = resolved("pc_darts_circle_cifar10", *SMALL, "train.drop_path=0"), []
    for kind, how in ((TextbookTraining, CPU.device), (CompiledTraining, CPU)):
        torch.manual_seed(0)
        training = kind(space_of(config), GENOTYPE, config.train, how)
        before = flat(training.weights.tensors)
        training.update_weights(random_batch(config, 16).pieces[0][:2])
        results.append(flat(training.weights.tensors) - before)
    assert distance(*results) < 0.01


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.types, self.channels_last = set(), set(), True

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.add(name := function.overloadpacket.__name__)
        if name == "convolution":
            self.types.add(arguments[0].dtype)
            self.channels_last &= arguments[1].is_contiguous(memory_format=torch.channels_last)
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("stage", "order"), [("search", 1), ("search", 2), ("train", 1), ("score", 1)])
def test_each_half_is_replayed_whole_and_holds_nothing_that_a_graph_cannot(stage, order, precision, monkeypatch):
    networks, wrapped, prepare = [], [], compiled.compile_network
    for module in ("compiled", "sides"):
        monkeypatch.setattr(f"nas.benchmark.{module}.compile_network", lambda own: networks.append(own) or prepare(own))
    replayer = SimpleNamespace(device=CPU.device, wrap=lambda half: wrapped.append(half) or half)
    job = Job(stage, resolved("pc_darts_circle_cifar10", *SMALL, f"search.order={order}"), GENOTYPE)
    halves = rival(job, Compute(CPU.device, "plain", precision, replayer=replayer), compiled=True)
    assert halves == wrapped
    for half in halves:
        half()
    places = [weight.data_ptr() for weight in networks[0].parameters()]
    with Seen() as seen:
        for half in halves:
            half()
    assert places == [weight.data_ptr() for weight in networks[0].parameters()]
    assert not seen.names & {"_local_scalar_dense", "lift_fresh", "nonzero"}  # reads, and copies from the host
    assert (seen.types, seen.channels_last) == ({precision}, True)
    fused = {"search": {"_fused_sgd_", "_fused_adam_"}, "train": {"_fused_sgd_"}, "score": set()}[stage]
    assert {name for name in seen.names if name.startswith("_fused")} == fused
    assert ("_amp_update_scale_" in seen.names) == (precision == torch.float16 and stage != "score")


@pytest.mark.parametrize("capture", ["works", "ends the process", "has no memory"])
def test_the_result_says_whether_it_had_graphs(capture, monkeypatch, caplog):
    class Process(io.StringIO):
        """Answers as a worker does. Its capture is in its third step."""

        def __init__(self, *_, **__):
            super().__init__()
            self.stdin = self.stdout = self
            self.kill = lambda: None

        def readline(self):
            first, *requests = self.getvalue().splitlines()
            case = json.loads(first)
            fate = capture if case["side"] == "compiled" and case["cuda_graphs"] else None
            if requests[-1] == "finish":
                return json.dumps({"peak_mb": 1, "operators": 1, "cuda_graphs": fate == "works"})
            return "" if fate == "ends the process" and len(requests) == 3 else "[0.5]"

    monkeypatch.setattr(comparing, "subprocess", SimpleNamespace(Popen=Process, PIPE=None))
    monkeypatch.setattr(Replayer, "works_on", staticmethod(lambda device: True))
    job, chooser = Job("train", resolved("darts_cifar10"), GENOTYPE), SimpleNamespace(device=CPU.device)
    chooser.compute = lambda job: on("torch")
    case = comparing.compare(job, chooser, ["product", "baseline", "compiled"], steps=2)
    text = bench_text({"hardware": "", "extensions": [], "cases": [case | {"name": "", "on_card": None}]})
    assert case["compiled"]["cuda_graphs"] == ("with graphs" in text) == (capture == "works")
    assert ("WITHOUT graphs" in text) == ("without CUDA graphs" in caplog.text) == (capture != "works")
