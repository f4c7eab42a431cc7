"""CUDA and NCCL. Run them alone with: pytest -m gpu"""

import pytest
import torch
from support import (
    CPU,
    NAS,
    TINY,
    assert_same_bits,
    distance,
    make_images,
    metrics,
    random_batch,
    resolved,
    run_process,
)
from torch import nn

import nas
from nas.runtime.gradients import Compute
from nas.runtime.hardware import choose_device, full_float32
from nas.searching.searcher import Searcher
from nas.training.trainer import Trainer

pytestmark = pytest.mark.gpu
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")

EXACT = (*TINY, "device=cuda", "runtime.deterministic=true", "search.epochs=4", "train.epochs=4")
CELLS = ("run", "quickstart", *EXACT, "search.warmup_epochs=1", "train.drop_path=0.3", "train.auxiliary_weight=0.4")
COMMANDS = {
    "second order": (*CELLS, "search.order=2", "search.methods=[darts_minus, beta_darts]"),
    "sampling": (*CELLS, "search.methods=[dirichlet]", "search.edge_normalization=false", "train.accumulation=2"),
    "integrated": (
        "train",
        "resnet_cifar10",
        "data.name=fashion_mnist",
        *EXACT,
        "model.depth=8",
        "model.kernel=integrated",
    ),
}


@pytest.mark.parametrize("engine", ["plain", "fused"])
def test_cuda_steps_equal_the_cpus(engine):
    config = resolved("quickstart", "search.order=2", f"search.engine={engine}", "data.image_size=[13, 18]")
    searchers = [Searcher(config, compute, torch.float64) for compute in (CPU, Compute(choose_device("cuda")))]
    for searcher in searchers:
        batches = [random_batch(config, 4, seed, torch.float64, searcher.compute.device) for seed in range(2)]
        searcher.step(*batches, 0.05)
    assert distance(searchers[1].weights.values, searchers[0].weights.values) < 1e-9
    assert distance(searchers[1].architecture.values, searchers[0].architecture.values) < 1e-5


@pytest.mark.parametrize("genotype", ["amoebanet", "o_darts", "pc_darts_circle_cifar10"])
def test_cuda_retraining_gradients_equal_the_cpus(genotype):
    config = resolved("quickstart", "train.auxiliary_weight=0.4", "model.channels=23")
    gradients = []
    for device in (CPU.device, choose_device("cuda")):
        with full_float32(device):
            trainer = Trainer(config, nas.load_genotype(genotype), Compute(device))
            gradients.append(trainer.gradient(random_batch(config, 16, device=device))[0])
    assert distance(*gradients) < 2e-2


def test_bfloat16_gradients_point_the_same_way():
    config, device = resolved("quickstart"), choose_device("cuda")
    batch = random_batch(config, 64, device=device)
    lowered, full = (
        Searcher(config, how).joint_gradient(batch)[0] for how in (Compute.of(config, device), Compute(device))
    )
    assert torch.cosine_similarity(lowered, full, dim=0) > 0.9


def test_the_probes_have_no_tf32():
    conv, x = nn.Conv2d(256, 256, 3).cuda(), torch.randn(8, 256, 16, 16, device="cuda")
    with full_float32(x.device):
        result = conv(x)
    assert distance(result, conv.double()(x.double())) < 1e-5


def test_a_step_never_waits_for_the_gpu():
    config = resolved("quickstart", "search.order=2")
    searcher, batch = Searcher(config, Compute.of(config, choose_device("cuda"))), random_batch(config, device="cuda")
    searcher.step(batch, batch, 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scores = searcher.step(batch, batch, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scores.isfinite().all()


@pytest.mark.parametrize("name", COMMANDS)
def test_replayed_and_resumed_runs_equal_an_eager_one(name, cli, tmp_path):
    command = COMMANDS[name]
    stages = ["search", "train"] if command[0] == "run" else ["train"]
    cli(*command, "--out", tmp_path / "eager")
    for _ in range(3):
        output = cli(
            *command, "runtime.cuda_graphs=true", "runtime.pause_after_epochs=3", "--out", tmp_path / "replayed"
        )
        assert "capture failed" not in output.err
    assert_same_bits(tmp_path / "eager", tmp_path / "replayed", stages)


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
    ]
    run_process(*command, "--out", tmp_path / "eager")
    assert "capture failed" in run_process(*command, "runtime.cuda_graphs=true", "--out", tmp_path / "tried").stderr
    assert_same_bits(tmp_path / "eager", tmp_path / "tried", ["search"])


@pytest.mark.parametrize("changes", [[], ["train.compile=true"], ["search.recompute=true", "runtime.cuda_graphs=true"]])
def test_streamed_images_train_with_the_cuda_defaults_and_load_on_the_cpu(changes, tmp_path, caplog):
    root = make_images(tmp_path / "images", {f"{split}/{name}": 16 for split in ("train", "test") for name in "ab"})
    settings = [*TINY, "device=auto", f"data.root={root}", "data.memory_mb=0", "runtime.workers=2", "train.epochs=12"]
    assert nas.run("folder", [*settings, *changes], out=tmp_path / "run")["top1"] == 100
    assert "capture failed" not in caplog.text
    assert nas.evaluate(tmp_path / "run", ["device=cpu"])["top1"] == 100


@two_cards
def test_nccl_ranks_equal_one_card_that_accumulates(tmp_path):
    command = [*NAS, *COMMANDS["second order"], "--out"]
    run_process(*command, tmp_path / "two", "runtime.ranks=2", "runtime.cuda_graphs=true")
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
