"""CUDA and NCCL. Run them alone with: pytest -m gpu"""

import re

import pytest
import torch
from support import (
    CPU,
    NAS,
    TINY,
    assert_ran,
    assert_same_bits,
    distance,
    environment,
    for_family,
    make_images,
    metrics,
    random_batch,
    resolved,
    run_process,
    searcher_for,
    trainer_for,
)
from torch import nn

import nas
from nas.runtime.compute import Compute
from nas.runtime.hardware import choose_device
from nas.runtime.precision import choose_precision, full_float32

pytestmark = pytest.mark.gpu
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")

EXACT = (*TINY, "device=cuda", "runtime.deterministic=true", "search.epochs=4", "train.epochs=4")
BACKENDS = ["torch", "triton"]
CELLS = ("run", "quickstart", *EXACT, "search.warmup_epochs=1", "train.drop_path=0.3", "train.auxiliary_weight=0.4")
COMMANDS = {
    "second order": (*CELLS, "search.order=2", "search.methods=[darts_minus, beta_darts]"),
    "sampling": (*CELLS, "search.methods=[dirichlet]", "search.edge_normalization=false", "train.accumulation=2"),
    "integrated": (
        "train",
        "resnet_cifar10",
        "data.name=fashion_mnist",
        *for_family("resnet_cifar", EXACT),
        "model.depth=8",
        "model.kernel=integrated",
    ),
}


@pytest.mark.parametrize("backend", ["plain", "torch"])
def test_cuda_steps_equal_the_cpus(backend):
    config = resolved("quickstart", "search.order=2", "data.image_size=[13, 18]")
    searchers = [searcher_for(config, how, torch.float64) for how in (CPU, Compute(choose_device("cuda"), backend))]
    for searcher in searchers:
        batches = [random_batch(config, 4, seed, torch.float64, searcher.compute.device) for seed in range(2)]
        searcher.step(*batches, 0.05)
    assert_ran(searchers[1].engine, backend)
    assert distance(searchers[1].weights.values, searchers[0].weights.values) < 1e-9
    assert distance(searchers[1].architecture.values, searchers[0].architecture.values) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("genotype", ["amoebanet", "o_darts", "pc_darts_circle_cifar10"])
def test_cuda_retraining_gradients_equal_the_cpus(genotype, backend):
    config = resolved("quickstart", "train.auxiliary_weight=0.4", "model.channels=23")
    gradients = []
    for compute in (CPU, Compute(choose_device("cuda"), backend)):
        with full_float32(compute.device):
            trainer = trainer_for(config, nas.load_genotype(genotype), compute)
            gradients.append(trainer.gradient(random_batch(config, 16, device=compute.device))[0])
        assert_ran(trainer.engine, compute.backend)
    assert distance(*gradients) < 2e-2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_half_precision_gradients_point_the_same_way(precision, backend):
    config, device = resolved("quickstart"), choose_device("cuda")
    batch, lowered = (
        random_batch(config, 64, device=device),
        Compute(device, backend, choose_precision(precision, device)),
    )
    if lowered.loss_scale:
        lowered.loss_scale.value.fill_(256)
    searchers = [searcher_for(config, how) for how in (lowered, Compute(device, "plain"))]
    assert torch.cosine_similarity(*(searcher.joint_gradient(batch)[0] for searcher in searchers), dim=0) > 0.9
    assert_ran(searchers[0].engine, backend)


def test_every_back_end_and_its_replay_pass_the_self_check():
    checks = nas.doctor("quickstart", ["device=cuda"])["checks"]
    assert {check["backend"] for check in checks} - {"triton_cublas"} == set(BACKENDS)
    assert [check for check in checks if check["problem"] or check["replay_problem"]] == []
    assert all(check["replay_seconds"] for check in checks if check["stage"] != "score")
    assert all(check["replays_scoring"] for check in checks if check["stage"] == "train")


def test_wide_products_are_checked_and_timed_both_ways(tmp_path, caplog):
    caplog.set_level("INFO", "nas")
    nas.train("quickstart", [*TINY, "device=cuda", "model.channels=36"], genotype="darts_v2", out=tmp_path)
    assert "failed its check" not in caplog.text
    assert re.search(r"a step: triton \S+ ms, torch \S+ ms, triton_cublas \S+ ms", caplog.text)


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_the_compiled_rival_replays_its_whole_step(precision):
    small = ["search.cells=3", "search.nodes=1", "search.space=[skip_connect, dil_conv_3x3]", "search.batch_size=8"]
    small += ["model.cells=3", "model.channels=8", "train.batch_size=8", "runtime.backend=torch", "device=cuda"]
    cases = ["pc_darts_circle", "second_order", "retrain_cifar", "score_cifar"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_COMPILE_DISABLE", "1")  # generating the code takes many minutes
        result = nas.bench(cases, [*small, f"runtime.precision={precision}"], steps=1)
    assert [(case["compiled"]["cuda_graphs"], case["compiled"]["graph_problem"]) for case in result["cases"]] == [
        (True, None)
    ] * len(cases)


def test_the_probes_have_no_tf32():
    conv, x = nn.Conv2d(256, 256, 3).cuda(), torch.randn(8, 256, 16, 16, device="cuda")
    with full_float32(x.device):
        result = conv(x)
    assert distance(result, conv.double()(x.double())) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_never_waits_for_the_gpu(backend):
    config, device = resolved("quickstart", "search.order=2"), choose_device("cuda")
    searcher, batch = searcher_for(config, Compute(device, backend, torch.float16)), random_batch(config, device="cuda")
    searcher.step(batch, batch, 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scores = searcher.step(batch, batch, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scores.isfinite().all()
    assert_ran(searcher.engine, backend)


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "torch") for name in COMMANDS), ("second order", "triton"), ("sampling", "triton")]
)
def test_replayed_and_resumed_runs_equal_an_eager_one(name, backend, cli, tmp_path):
    command = (*COMMANDS[name], f"runtime.backend={backend}")
    cli(*command, "runtime.cuda_graphs=false", "--out", tmp_path / "eager")
    for _ in range(3):
        cli(*command, "runtime.pause_after_epochs=3", "--out", tmp_path / "replayed")
        assert environment(tmp_path / "replayed").items() >= {"backend": backend, "cuda_graphs": True}.items()
    assert_same_bits(
        tmp_path / "eager", tmp_path / "replayed", ["search", "train"] if command[0] == "run" else ["train"]
    )


def test_a_failed_capture_falls_back_and_says_why(tmp_path):
    (tmp_path / "waiting.py").write_text(
        "import nas, torch\n"
        "class Waits(torch.nn.AvgPool2d):\n"
        "    def forward(self, x):\n"
        "        x.sum().item()\n"
        "        return super().forward(x)\n"
        "nas.register_op('waits')(lambda channels, stride, context: Waits(3, stride, 1))\n"
    )
    command = [
        *NAS,
        "search",
        "quickstart",
        *EXACT,
        f"plugins={tmp_path / 'waiting.py'}",
        "search.space=[waits, sep_conv_3x3]",
        "runtime.backend=torch",
    ]
    run_process(*command, "runtime.cuda_graphs=false", "--out", tmp_path / "eager")
    assert "capture failed" in run_process(*command, "--out", tmp_path / "tried").stderr
    assert_same_bits(tmp_path / "eager", tmp_path / "tried", ["search"])


@pytest.mark.parametrize("changes", [[], ["train.compile=true"], ["search.recompute=true"]])
def test_streamed_images_train_with_the_cuda_defaults_and_load_on_the_cpu(changes, tmp_path, caplog):
    root = make_images(tmp_path / "images", {f"{split}/{name}": 16 for split in ("train", "test") for name in "ab"})
    settings = [*TINY, "device=auto", f"data.root={root}", "data.memory_mb=0", "runtime.workers=2", "train.epochs=12"]
    assert nas.run("folder", [*settings, *changes], out=tmp_path / "run")["top1"] == 100
    assert "failed its check" not in caplog.text
    assert nas.evaluate(tmp_path / "run", ["device=cpu"])["top1"] == 100


@two_cards
def test_nccl_ranks_equal_one_card_that_accumulates(tmp_path):
    command = [*NAS, *COMMANDS["second order"], "runtime.backend=triton", "--out"]
    run_process(*command, tmp_path / "two", "runtime.ranks=2")
    run_process(*command, tmp_path / "one", "search.accumulation=2", "train.accumulation=2")
    assert_same_bits(
        tmp_path / "one", tmp_path / "two", ignoring=("running_mean", "running_var", "num_batches_tracked")
    )


@two_cards
def test_synchronised_bn_equals_one_card_with_the_whole_batch(tmp_path):
    command = [
        *NAS,
        "train",
        "quickstart",
        *EXACT,
        "runtime.precision=float32",
        "train.lr=1e-4",
        "--genotype",
        "darts_v2",
    ]
    run_process(*command, "runtime.ranks=2", "train.sync_bn=true", "--out", tmp_path / "two")
    run_process(*command, "--out", tmp_path / "one")
    two, one = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=2e-3)


@two_cards
def test_the_job_ends_when_one_nccl_rank_fails(tmp_path):
    (tmp_path / "failing.py").write_text(
        "import os, torch\n"
        "from nas.training.trainer import Trainer\n"
        "if os.environ.get('RANK') == '1':\n"
        "    Trainer.step = lambda *_: torch.empty(2**50, device='cuda')\n"
    )
    command = [*NAS, "train", "quickstart", *EXACT, "runtime.ranks=2", "--plugin", tmp_path / "failing.py"]
    assert (
        "Out of memory" in run_process(*command, "--genotype", "darts_v2", "--out", tmp_path / "run", status=1).stderr
    )
