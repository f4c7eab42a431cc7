"""What several test files share."""

import inspect
import json
import os
import subprocess
import sys
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import nas
from nas.common.tensor_files import read_tensors
from nas.config.unused import supernet_keys
from nas.data.batches import Batch, Piece
from nas.data.catalog import NAMED_SETS, with_facts
from nas.engine.dispatch import PLAIN, Recomputing
from nas.ops.plan import plain_engine
from nas.runtime.compute import Compute
from nas.runtime.weights import with_gaps
from nas.searching.oneshot.architecture import op_scores
from nas.searching.oneshot.searcher import Searcher
from nas.searching.search_space import SearchSpace
from nas.spaces.darts.space import DartsSpace, cell_decisions
from nas.spaces.derivation import best_picks
from nas.spaces.families import families, space_of
from nas.spaces.module.space import ModuleSpace
from nas.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
CPU = Compute(torch.device("cpu"), backend="cpp")
NAS = [sys.executable, "-m", "nas"]

needs_interpreter = pytest.mark.skipif(
    not find_spec("triton") or os.environ.get("TRITON_INTERPRET") != "1",
    reason="needs Triton's interpreter; beside a card, set TRITON_INTERPRET=1",
)

# Shrinks a recipe of `cells` until a run takes a second or so. `for_family` fits it to another family.
TINY = (
    *("device=cpu", "data.limit=40", "search.nodes=2", "search.cells=3", "search.channels=4"),
    *("search.epochs=2", "search.warmup_epochs=0", "search.batch_size=8", "search.trials=0", "search.proxies=null"),
    *("model.cells=3", "model.channels=4", "train.epochs=2", "train.batch_size=8", "study.random_search=false"),
    "study.baseline=false",
)

BY_SGD = (
    *("train.optimizer=sgd", "train.lr=0.1", "train.momentum=0.9", "train.nesterov=false", "train.weight_decay=5e-4"),
    *("train.decay_norms_and_biases=true", "train.schedule=cosine", "train.per_step_schedule=false"),
    "train.ramp_epochs=3",
)

MODERN = (
    *("train.optimizer=adamw", "train.lr=0.003", "train.decay_norms_and_biases=false", "train.per_step_schedule=true"),
    *("train.average_decay=0.9", "train.balance_classes=true", "train.trivial_augment=true"),
    *("train.mixup=0.2", "train.cutmix=1"),
)


def for_family(family, settings=TINY):
    """`model.family`, and those of `settings` that it reads. One that is not built in is a user's network."""
    config = nas.load_config({"model.family": family})
    unread = families().get(family, ModuleSpace)(config.model, config.search, None).unread_keys()
    return (*(setting for setting in settings if setting.partition("=")[0] not in unread), f"model.family={family}")


def for_strategy(*settings):
    """Those that the strategy which they name reads."""
    named = [each for each in settings if each.startswith("search.strategy=")]
    unread = () if not named or nas.load_config({}, named[-1:]).search.has_supernet else supernet_keys()
    return [each for each in settings if each.partition("=")[0] not in unread]


TINY_RESNET = (*for_family("resnet_cifar"), "model.depth=8")


def on(backend, precision=torch.float32):
    return Compute(torch.device("cpu"), backend, precision)


def backends_that_ran(engine):
    """Told by the code that each cell was handed to, not by the engine's own label."""
    engine = engine.engine if isinstance(engine, Recomputing) else engine
    if engine is plain_engine:
        return {PLAIN}
    return {
        inspect.getmodule(runner).__name__.split(".")[3] + "_cublas" * getattr(runner, "cublas", False)
        for runner in [*engine.runners.values(), *(runner for _, runner in engine.narrowed.values())]
    }


def assert_ran(engine, backend):
    assert backends_that_ran(engine) == {backend}


def without_gaps(weights, vector):
    """The part of a flat gradient that belongs to the parameters."""
    kept = with_gaps([torch.ones_like(weight) for weight in weights.parameters], weights.gaps)
    return vector[: len(weights.values)][torch.cat(kept).bool()]


def reference(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())


def draw(label, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(label.encode())).standard_normal(tuple(shape)))


def draw_weight(label, shape):
    return draw(label, shape) / np.prod(shape[1:]) ** 0.5


def distance(actual, expected):
    actual, expected = (torch.as_tensor(value, dtype=torch.float64).detach().cpu() for value in (actual, expected))
    return float((actual.flatten() - expected.flatten()).norm() / expected.norm())


def resolved(recipe, *overrides):
    """With BN after the supernet's pools, as the papers have it, unless that is overridden."""
    config = nas.load_config(recipe, ["search.pool_norm=true", *overrides])
    return with_facts(config, NAMED_SETS[config.data.name])


def searcher_for(config, compute, dtype=torch.float32):
    return Searcher(SearchSpace(space_of(config)), config.seed, compute, dtype)


def trainer_for(config, genotype, compute):
    return Trainer(space_of(config), genotype, config.train, config.seed, compute)


def cell_from(scores, ops, nodes, limits=()):
    """By DARTS's rule."""
    decisions, config = cell_decisions(tuple(ops), nodes), nas.load_config({"search.nodes": nodes})
    return DartsSpace(config.model, config.search, None).genotype_of(best_picks(scores, decisions, limits), decisions)


def cell_scores(alpha, beta, nodes):
    return op_scores(alpha, beta, cell_decisions(("any",), nodes, edge_normalization=True))


def batch_of(images, labels, seed=0):
    return Batch([Piece(images, labels, 1, seed)], len(images))


def random_batch(config, size=4, seed=0, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(size, config.data.channels, *config.data.image_size, generator=generator, dtype=dtype)
    return batch_of(images.to(device), (torch.arange(size) % config.data.classes).to(device), seed)


def stored(run, stage):
    return read_tensors(Path(run) / "checkpoints" / f"{stage}.safetensors")[0]


def environment(run):
    return json.loads((Path(run) / "environment.json").read_text())


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def assert_same_bits(first, second, stages=("search", "train"), ignoring=()):
    for stage in stages:
        ours, theirs = stored(first, stage), stored(second, stage)
        assert ours.keys() == theirs.keys()
        compared = [name for name in ours if not name.endswith(ignoring)]
        assert [name for name in compared if not torch.equal(ours[name], theirs[name])] == []
    if not ignoring:
        timeless = [[line | {"train_seconds": 0} for line in metrics(run)] for run in (first, second)]
        assert timeless[0] == timeless[1]


def run_process(*arguments, status=0, **options):
    done = subprocess.run([str(part) for part in arguments], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stderr
    return done


def make_images(root, counts, size=(16, 16), suffix=".png"):
    """`counts` maps folders such as "train/cat" to numbers of images. Each class has its own colour."""
    for folder, count in counts.items():
        colour = np.random.RandomState(zlib.crc32(Path(folder).name.encode())).randint(40, 216, 3)
        noise = np.random.RandomState(zlib.crc32(folder.encode()))
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = colour + noise.randint(-40, 40, (*size, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / folder / f"{number}{suffix}")
    return root


def candidates(run):
    return [json.loads(line) for line in (Path(run) / "candidates.jsonl").read_text().splitlines()]
