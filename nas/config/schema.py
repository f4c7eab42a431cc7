"""Every config key. The docstrings are the source of `docs/config.md`."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, TypeAdapter, ValidationError, field_validator, model_validator

from nas.common import limits
from nas.common.formats import CONFIG
from nas.config.fields import (
    Cells,
    Count,
    Depth,
    FlagOrAuto,
    Fraction,
    Key,
    NameWithOptions,
    NonNegative,
    OneOrMore,
    Positive,
    Real,
    Resolution,
    Section,
    Share,
    Size,
    Whole,
    Width,
)

Stage = Literal["search", "train"]
STAGES: tuple[Stage, ...] = ("search", "train")

Stem = Literal["auto", "small", "medium", "large"]
Engine = Literal["fused", "plain"]

_UNMARKED = Key(0)

DATA_EDITION = 2
DATA_NAMES = ("fashion_mnist", "cifar10", "cifar100", "imagenet", "folder", "custom")
TORCHVISION = "torchvision:"


def _range(value: Any) -> Any:
    if value in ("auto", "bytes"):
        return value
    try:
        low, high = TypeAdapter(tuple[Real, Real]).validate_python(value)
    except ValidationError:
        raise ValueError("should be auto, bytes or [low, high]") from None
    if not low < high:
        raise ValueError("should be [low, high], with low below high")
    return low, high


def _column_or_none(value: Any) -> Any:
    if value is True or isinstance(value, list | dict):
        raise ValueError("should be a column's name, false or null")
    return value if value is None or value is False else str(value)


OptionalColumn = Annotated[Literal[False] | str | None, BeforeValidator(_column_or_none)]


class DataConfig(Section):
    name: str = "fashion_mnist"
    """`fashion_mnist`, `cifar10`, `cifar100`, `imagenet`, `folder` or `torchvision:NAME`. `custom` is from Python."""
    root: Annotated[str | None, Key.FREE | Key.LOCAL] = None
    """A folder, or a labels table, `.npz`, `.parquet` or `.tar` file. Downloads go to `data` by default."""
    image_column: Annotated[str | None, Key.SCORING] = None
    """The column that names or holds the images, where that is ambiguous."""
    label_column: Annotated[str | None, Key.SCORING] = None
    """The column of the labels, where that is ambiguous."""
    group_column: Annotated[OptionalColumn, Key.FROM_DATA | Key.SCORING] = None
    """Images that share its value, such as a patient's, stay on one side of a split. Null finds it; false is none."""
    split_column: Annotated[OptionalColumn, Key.FROM_DATA] = None
    """The column that gives each image's split. Null finds it, and false is none."""
    no_label: Annotated[Annotated[tuple[str, ...], OneOrMore] | None, Key.FROM_DATA] = None
    """Labels that mean that an image has none, such as `NA` or `-1`. Once it is set, every other label is a class."""
    merge_case: Annotated[bool | None, Key.SCORING] = None
    """Whether a file's labels that differ only in letter case are one class. Null merges rare spellings, or asks."""
    labels: Annotated[Literal["auto", "folders", "subfolders"], Key.FROM_DATA] = "auto"
    """Where that is ambiguous: the classes are the `folders`, whatever a table says, or the `subfolders` in those."""
    image_size: Annotated[Size | None, Key.FROM_DATA | Key.CHOOSABLE] = None
    """The network's input: a side, or `[height, width]`. Null takes it from the data."""
    limit: Annotated[Annotated[Whole, Field(ge=2)] | None, Key.SCORING] = None
    """Keep at most this many images of each split, balanced by class."""
    classes: Annotated[Annotated[Whole, Field(ge=2, le=limits.CLASSES)] | None, Key.FROM_DATA] = None
    """The number of classes. Null takes it from the data."""
    channels: Annotated[Annotated[Count, Field(le=limits.CHANNELS)] | None, Key.FROM_DATA] = None
    """Channels of an image. Photographs are read as 1 (grey) or 3 (RGB). Null takes it from the data."""
    range: Annotated[Literal["auto", "bytes"] | tuple[Real, Real], BeforeValidator(_range), Key.FROM_DATA] = "auto"
    """`[low, high]`: the values of 16-bit, 32-bit and float images that become 0 and 1. `bytes` reads 8 bits."""
    pages: Annotated[Literal["auto", "first", "all"], Key.FROM_DATA] = "auto"
    """`all` reads a TIFF's pages and bands as channels. `first` reads the picture that a viewer shows."""
    channel_axis: Annotated[Literal["auto", "first", "last"], Key.FROM_DATA] = "auto"
    """Where an array has its channels, if its shape does not tell."""
    background: Annotated[Literal["auto"] | Annotated[Whole, Field(le=255)], Key.FROM_DATA] = "auto"
    """The grey level behind what is transparent. `auto` is white, unless that would hide a picture."""
    transformed: Annotated[bool | None, Key.FROM_DATA | Key.SCORING] = None
    """Whether images from Python went through a transform that files would miss. Null finds out."""
    mean: Annotated[Annotated[tuple[Real, ...], OneOrMore] | None, Key.FROM_DATA] = None
    """Subtracted from each channel, on a scale of 0 to 1. Null takes it from the data."""
    std: Annotated[Annotated[tuple[Positive, ...], OneOrMore] | None, Key.FROM_DATA] = None
    """Then each channel is divided by this. Null takes it from the data."""
    crop: Annotated[Literal["auto", "pad", "resized"], Key.FROM_DATA] = "auto"
    """`pad`: resize, pad and crop at random. `resized`: ImageNet's random resized crop."""
    padding: Annotated[Annotated[Whole, Field(le=limits.IMAGE_SIDE)] | None, Key.FROM_DATA | Key.CHOOSABLE] = None
    """Pixels added on each side by the `pad` crop. Null is an eighth of the shorter side."""
    margin: Literal["black", "reflected"] = "black"
    """What those pixels show. A reflection is at most a pixel narrower than the shorter side."""
    flip: Annotated[FlagOrAuto, Key.FROM_DATA] = "auto"
    """Mirror half of the training images. `auto` does so where that is known, or measured, to be harmless."""
    test_fraction: Share = 0.2
    """The share of each class held out for testing, when the data has no test split."""
    validation_fraction: Fraction = 0.0
    """The share of each class held out of both stages' training images, and scored after each epoch."""
    split_seed: Whole = 0
    """Decides which images `limit` keeps and which are held out, so that runs of any `seed` share them."""
    memory_mb: Annotated[NonNegative, Key.FREE | Key.LOCAL] = 2048
    """Image files that fit in this many megabytes, once resized, are held in memory. Others stream."""
    packed: Annotated[FlagOrAuto, Key.FROM_DATA] = False
    """Stream the training images from a cache of shrunken copies. `auto` does so if they stream, and it fits."""
    cache: Annotated[str | None, Key.FREE | Key.LOCAL] = None
    """The folder for packed images, and for what large Parquet and `.npz` files hold. Null is the user's cache."""
    edition: Annotated[Annotated[Count, Field(le=DATA_EDITION)] | None, Key.FROM_DATA] = None
    """The rules by which images are read and split. Null is the latest, and a run keeps those that it began with."""

    @field_validator("name")
    @classmethod
    def _known_name(cls, name: str) -> str:
        if name not in DATA_NAMES and not name.startswith(TORCHVISION):
            raise ValueError(f"should be {', '.join(map(repr, DATA_NAMES))} or '{TORCHVISION}NAME'")
        return name


class RuntimeConfig(Section):
    ranks: Annotated[Count | Literal["all"], Key.LOCAL] = 1
    """Processes to start on this machine; `all` is one for each GPU. Under torchrun, leave it out."""
    workers: Annotated[Annotated[Whole, Field(le=1024)] | None, Key.LOCAL] = None
    """Loader processes for each rank, when images stream. Null shares the cores out, as far as memory allows."""
    backend: Annotated[Literal["auto", "torch", "cpp", "triton", "triton_cublas"], Key.ROUNDING | Key.LOCAL] = "auto"
    """What runs the fused engine's cells and blocks. `auto` is the fastest that agrees with the plain modules."""
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Key.ROUNDING] = "auto"
    """`auto` is `bfloat16` where that is faster, `float16` with loss scaling on older cards, and else `float32`."""
    deterministic: Annotated[bool, Key.ROUNDING] = False
    """Use only deterministic CUDA algorithms. The CPU is always deterministic."""
    cuda_graphs: Annotated[FlagOrAuto, Key.ROUNDING | Key.LOCAL] = "auto"
    """Replay each forward and backward pass as a CUDA graph, if that passes its check. `auto`, true or false."""
    pause_after_epochs: Annotated[Count | None, Key.LOCAL] = None
    """Save and exit after this many epochs of one command. Schedules are unchanged."""
    pause_after_minutes: Annotated[Positive | None, Key.LOCAL] = None
    """Save and exit after this many minutes of one command."""


class StageConfig(Section):
    """What the search and the retraining both have."""

    stage: ClassVar[Stage]

    engine: Annotated[Engine, Key.ROUNDING] = "fused"
    """`fused` is fast; `plain` is the textbook form of the same function."""
    epochs: Annotated[Count, Field(le=10**6), Key.CHOOSABLE] = 50
    """Passes over the data."""
    batch_size: Annotated[Whole, Field(ge=2), Key.STEP] = 64
    """Images in a step, over all ranks."""
    accumulation: Annotated[Count, Key.ROUNDING | Key.STEP] = 1
    """Each rank takes its share of a batch in this many pieces, to save memory."""
    loss: Annotated[NameWithOptions, Key.STEP] = "cross_entropy"
    """Or one of your own: its name, or a mapping from that to its options."""
    label_smoothing: Fraction = 0.0
    """The share of each label that is spread over all classes."""
    optimizer: Annotated[NameWithOptions, Key.STEP] = "sgd"
    """Of the weights: `sgd`, `adamw`, `muon`, or one of your own, given as a loss is."""
    lr: Positive = 0.025
    """The weights' learning rate, before the schedule."""
    min_lr: NonNegative = 0.0
    """Where the `cosine` and `linear` schedules end."""
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    """How the rate changes from epoch to epoch."""
    milestones: Annotated[tuple[Share, ...], OneOrMore] = (0.5, 0.75)
    """Fractions of the run at which the `step` schedule divides the rate by 10."""
    ramp_epochs: Whole | NonNegative = 0
    """The rate of epoch e is multiplied by (e + 1) / this, until that reaches 1."""
    momentum: Fraction = 0.9
    """The optimiser's momentum, which is AdamW's first beta."""
    nesterov: bool = False
    """Use Nesterov's form of it, in `sgd` and `muon`."""
    weight_decay: NonNegative = 3e-4
    """L2 decay under `sgd`, and decoupled decay under `adamw`. `muon` decays all but the convolutions."""
    decay_norms_and_biases: bool = True
    """False spares the parameters of one dimension from `weight_decay`."""
    grad_clip: Positive | None = 5.0
    """The greatest norm of the weights' gradient. Null does not clip."""
    mixup: Annotated[NonNegative, Field(le=1000), Key.STEP] = 0.0
    """Blend each image with another, by a share drawn from Beta(this, this). 0 is off."""
    cutmix: Annotated[NonNegative, Field(le=1000), Key.STEP] = 0.0
    """Paste a box of another image into each, with a share of the area drawn likewise. 0 is off."""
    trivial_augment: bool = False
    """Make one of TrivialAugment's 14 changes to each image, at a random strength."""
    cutout: Whole = 0
    """Side of the square cut out of each training image."""
    color_jitter: bool = False
    """Vary brightness, contrast and saturation by up to 0.4, and hue by up to 0.2."""
    drop_path: Annotated[Fraction, Key.FAMILY | Key.STEP] = 0.0
    """The probability towards which drop-path rises, in the `cells` family."""

    @property
    def length(self) -> int:
        """The epochs that are really run."""
        return self.epochs

    @model_validator(mode="after")
    def _rate_falls(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) exceeds lr ({self.lr}). Lower min_lr")
        return self


class SearchConfig(StageConfig):
    stage = "search"

    strategy: str = "gradient"
    """What proposes networks: `gradient`, `single_path`, `random`, `evolution`, `guided`, `local` or your own."""
    trials: Annotated[Whole, Field(le=limits.TRIALS), Key.CHOOSABLE] = 0
    """Candidates that are briefly trained before one is chosen. 0 takes the strategy's first proposal."""
    trial_epochs: Annotated[Count | None, Key.CHOOSABLE] = None
    """Epochs of the longest trials. Null is a sixth of `train.epochs`, rounded up."""
    horizon_epochs: Annotated[Positive | None, Key.CHOOSABLE] = None
    """Give all trials the same time, and judge by the time in which a typical candidate trains this many epochs."""
    halving: Count = 3
    """One candidate in this many goes on to a trial that is this many times as long. 1 trains all alike."""
    continue_trials: bool = True
    """A promoted trial goes on from its weights, for the epochs that it lacks. False trains it afresh."""
    trial_minutes: Positive | None = None
    """Propose no more candidates once the trials are expected to take this long."""
    proxies: Annotated[tuple[str, ...], OneOrMore] | None = None
    """Zero-cost scores that shortlist the candidates. Null is `nwot`, `synflow` and `jacov` for `guided`, else none."""
    shortlist: Annotated[Count, Field(le=limits.TRIALS), Key.CHOOSABLE] = 300
    """Candidates that the proxies rank, or that a `single_path` supernet scores."""
    table: str | None = None
    """A CSV file with an `arch` column, in which trials and proxies are looked up."""
    table_column: str | None = None
    """Its column of the trials' scores."""
    table_better: Literal["auto", "higher", "lower"] = "auto"
    """Which of its scores are better. `auto` is lower for a column named as a loss or an error, and else higher."""
    space: Annotated[str | tuple[str, ...], Key.FAMILY] = "full"
    """The ops to choose among: one of the family's lists from `nas list spaces`, or a list of op names."""
    first_guess: Annotated[str | None, Key.FAMILY | Key.CHOOSABLE] = None
    """The `stack` near which sizes are searched, and whose sizes a supernet has. Null follows from the images."""
    resolutions: Annotated[Annotated[tuple[Resolution, ...], OneOrMore] | None, Key.FAMILY] = None
    """The sides to which a `stack` may resize its input. Null is those near the first guess's."""
    widths: Annotated[Annotated[tuple[Width, ...], OneOrMore] | None, Key.FAMILY] = None
    """Likewise the channels that each of its stages may have."""
    depths: Annotated[Annotated[tuple[Depth, ...], OneOrMore] | None, Key.FAMILY] = None
    """Likewise the layers."""
    channels: Annotated[Width, Key.FAMILY | Key.SUPERNET] = 16
    """Width of the supernet's first cells."""
    cells: Annotated[Cells, Key.FAMILY | Key.SUPERNET] = 8
    """Cells in the supernet."""
    nodes: Annotated[Count, Field(le=limits.NODES), Key.FAMILY] = 4
    """Intermediate nodes of a cell, in the `cells` family."""
    stem: Annotated[Stem, Key.FAMILY | Key.FROM_DATA | Key.CHOOSABLE | Key.SUPERNET] = "auto"
    """`small` keeps the image's size, `medium` halves it and `large` divides it by 8."""
    channel_divisor: Annotated[Count, Key.FAMILY | Key.SUPERNET] = 1
    """Partial channels: one channel in this many goes through the mixed op."""
    edge_normalization: Annotated[bool, Key.FAMILY | Key.STEP | Key.SUPERNET] = False
    """Weight each edge by a softmax of β over its node's edges."""
    target_channels: Annotated[Width, Key.FAMILY | Key.SUPERNET] = 36
    """The retrained width, whose fan-ins the supernet's optimal separable ops take."""
    pool_norm: Annotated[bool, Key.FAMILY | Key.SUPERNET] = True
    """Put BN after the pools of a `cells` supernet, as DARTS does. A retrained network has none."""
    warmup_epochs: Annotated[Whole, Key.CHOOSABLE | Key.SUPERNET] = 0
    """First epochs, in which α and β stay frozen."""
    order: Annotated[Count, Field(le=2), Key.STEP | Key.SUPERNET] = 1
    """1, or 2 for the unrolled architecture gradient."""
    probe: Annotated[Positive, Key.SUPERNET] = 0.01
    """Length of the second order's finite-difference probe."""
    arch_lr: Annotated[Positive, Key.SUPERNET] = 3e-4
    """Adam's rate for α and β."""
    arch_weight_decay: Annotated[NonNegative, Key.SUPERNET] = 1e-3
    """L2 decay on α and β."""
    weight_fraction: Annotated[Share, Key.CHOOSABLE] = 0.5
    """The share of each class that trains the weights, of the supernet and of each trial."""
    arch_fraction: Annotated[Share, Key.CHOOSABLE] = 0.5
    """The share of each class that trains α and β, and scores the trials."""
    init_from: Annotated[str | None, Key.SUPERNET] = None
    """A search whose supernet and α start this one."""
    recompute: Annotated[bool, Key.ROUNDING | Key.STEP] = False
    """Recompute each cell's activations in the backward pass, to save memory."""
    methods: Annotated[dict[str, dict[str, Any]], Key.STEP | Key.SUPERNET] = Field(default_factory=dict)
    """Search methods: a list of names, or a mapping from each name to its options, or to false to drop it."""
    max_skips: Annotated[Whole | None, Key.LIMIT] = None
    """The most skip connections in the derived network; for `cells`, in its normal cell."""
    max_macs: Annotated[Count | None, Key.LIMIT] = None
    """Budget for the retrained network's MACs, such as `600e6`."""
    max_parameters: Annotated[Count | None, Key.LIMIT] = None
    """Budget for the retrained network's parameters."""
    max_latency_ms: Annotated[Annotated[Real, Field(ge=0.001, le=1e7)] | None, Key.LIMIT | Key.RISES] = None
    """Budget for the time of one image through the retrained network, in float32."""
    latency_runtime: Annotated[Literal["torch", "onnxruntime"], Key.LIMIT] = "torch"
    """What it is timed in."""
    latency_device: Annotated[Literal["cpu", "cuda"], Key.LIMIT] = "cpu"
    """What it is timed on, wherever the search runs. `cuda` needs the runtime `torch`."""
    latency_table: Annotated[str | None, Key.LIMIT | Key.FREE | Key.LOCAL] = None
    """Timings that `nas latency` made on another device. Null takes them on this machine, and caches them."""
    budget_weight: Annotated[NonNegative, Key.SUPERNET] = 0.0
    """Weight of a penalty on the expected cost's excess over a budget. At 0, only derivation applies the budget."""

    @field_validator("methods", mode="before")
    @classmethod
    def _options_by_name(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value or []
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return {name: {} for name in names}
        if isinstance(value, dict):
            return {
                name: {} if options is None or options is True else options
                for name, options in value.items()
                if options is not False
            }
        return value

    @property
    def has_budget(self) -> bool:
        return bool(self.max_macs or self.max_parameters or self.max_latency_ms)

    @property
    def has_supernet(self) -> bool:
        return self.strategy in ("gradient", "single_path")

    @property
    def has_candidates(self) -> bool:
        """False for a search that simply takes the genotype of α."""
        return self.strategy != "gradient" or bool(self.trials or self.proxies)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.channels % self.channel_divisor:
            raise ValueError(f"channel_divisor ({self.channel_divisor}) must divide channels ({self.channels})")
        if self.warmup_epochs >= self.epochs:
            raise ValueError(
                f"warmup_epochs ({self.warmup_epochs}) leaves none of the {self.epochs} epochs to train the "
                "architecture. Lower search.warmup_epochs or raise search.epochs"
            )
        if (self.latency_runtime, self.latency_device) == ("onnxruntime", "cuda"):
            raise ValueError("onnxruntime is timed on the CPU. Set latency_device to cpu, or latency_runtime to torch")
        if self.weight_fraction + self.arch_fraction > 1 + 1e-9:
            raise ValueError("weight_fraction and arch_fraction add up to more than 1. Lower one of them")
        return self


class MobileStage(Section):
    """Blocks of one width, in the `mobile` family. The first has the stride."""

    channels: Width
    blocks: Count = 1
    stride: Annotated[Count, Field(le=2)] = 1
    block: str | None = None  # for all of them, if they are not searched


_MACRO = tuple(MobileStage(channels=width, blocks=count, stride=2) for width, count in ((64, 2), (128, 3), (256, 3)))


class ModelConfig(Section):
    family: Annotated[str, Key.SEARCH] = "cells"
    """`cells` (DARTS's), `nb201`, `mobile`, `stack`, `timm:NAME`, another from `nas list families`, or your own."""
    genotype: Annotated[str | None, Key.FAMILY | Key.FREE | Key.LOCAL] = None
    """The genotype that `nas train` and `nas cost` take when neither `--genotype` nor a search gives one."""
    channels: Annotated[Width, Key.FAMILY | Key.COST | Key.CHOOSABLE] = 36
    """Width of the first cells."""
    cells: Annotated[Cells, Key.FAMILY | Key.COST | Key.CHOOSABLE] = 20
    """Cells in the network."""
    stem: Annotated[Stem, Key.FAMILY | Key.FROM_DATA | Key.COST | Key.CHOOSABLE] = "auto"
    """As `search.stem`."""
    stages: Annotated[tuple[MobileStage, ...], Key.FAMILY | Key.SEARCH] = _MACRO
    """Of `mobile`: each one's `channels`, `blocks` and `stride`, and a `block` if that is not to be searched."""
    stem_channels: Annotated[Width, Key.FAMILY | Key.SEARCH] = 32
    """Width of the `mobile` stem, and the greatest of the `stack` stem."""
    whiten: Annotated[bool, Key.FAMILY | Key.SEARCH] = True
    """The `stack` stem whitens the images' patches, and is not trained. False makes it an ordinary convolution."""
    head_channels: Annotated[Width, Key.FAMILY | Key.SEARCH] = 1280
    """Width of the last convolution of `mobile`."""
    resolution: Annotated[Resolution | None, Key.FAMILY | Key.COST | Key.CHOOSABLE] = None
    """The longer side to which a `timm:NAME` network resizes its input. Null leaves it as it is."""
    circular_layout: Annotated[Literal["even", "radial"], Key.SEARCH] = "even"
    """Where a circular kernel's points lie, in the search too."""
    depth: Annotated[Count, Field(le=2000), Key.FAMILY] = 20
    """Layers of a hand-designed network."""
    width: Annotated[Positive, Field(le=128), Key.FAMILY] = 1.0
    """Width multiplier of `resnet_cifar`, `resnet_baseline` and `wide_resnet`."""
    growth: Annotated[Width, Key.FAMILY] = 12
    """Growth rate of `densenet`."""
    kernel: Literal["square", "circular", "integrated", "optimal"] = "square"
    """The kind of a hand-designed network's convolutions."""
    kernel_size: Annotated[Count, Field(ge=3, le=15)] = 3
    """Their size, which is odd."""
    optimal_depth: Annotated[Count, Field(ge=2, le=4), Key.FAMILY] = 2
    """Layers in each `optimal` convolution of a hand-designed network."""
    internal_width: Annotated[Literal["min", "max/4", "4*min"], Key.FAMILY] = "min"
    """The width between those layers."""
    internal_norm: Annotated[bool, Key.FAMILY] = False
    """Put BN and ReLU between those layers."""
    spatially_separable: Annotated[bool, Key.FAMILY] = False
    """Split their K×K kernel into K×1 and 1×K."""

    @field_validator("stages")
    @classmethod
    def _few_blocks(cls, stages: tuple[MobileStage, ...]) -> tuple[MobileStage, ...]:
        if not 0 < sum(stage.blocks for stage in stages) <= limits.CELLS:
            raise ValueError(f"should have 1 to {limits.CELLS:,} blocks in all")
        return stages

    @field_validator("kernel_size")
    @classmethod
    def _odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError("should be odd")
        return size


class TrainConfig(StageConfig):
    stage = "train"

    lr: Annotated[Positive, Key.CHOOSABLE] = 0.025
    """The weights' learning rate, before the schedule."""
    ramp_epochs: Annotated[Whole | NonNegative, Key.CHOOSABLE] = 0
    """The rate of epoch e is multiplied by (e + 1) / this, until that reaches 1. It may be a fraction."""
    mixup: Annotated[NonNegative, Field(le=1000), Key.STEP | Key.CHOOSABLE] = 0.0
    """Blend each image with another, by a share drawn from Beta(this, this). 0 is off."""
    per_step_schedule: Annotated[bool, Key.CHOOSABLE] = False
    """Change the learning rate with every step, not once an epoch."""
    step_plan: Annotated[tuple[tuple[Whole, Count], ...] | None, Key.FINAL] = None
    """A time limit's record: pairs of a step, and the length in steps at which the schedule aims from then on."""
    average_decay: Annotated[Fraction, Key.FINAL] = 0.0
    """Score and export a moving average of the weights, with this decay for each step. 0 keeps none."""
    settle_bn: Annotated[bool, Key.FINAL] = True
    """After the last epoch, take BN's statistics anew from the final weights, on training images."""
    balance_classes: bool = False
    """Draw all classes equally often. Trials are then judged by balanced accuracy."""
    auxiliary_weight: Annotated[NonNegative, Key.FAMILY] = 0.0
    """Weight of the auxiliary head's loss, in the `cells` family. 0 builds no head."""
    test_every: Annotated[Whole | None, Key.FREE] = 1
    """Score the test split every so many epochs, for the curves. 0 does so only after the last; null, never."""
    baseline: Annotated[bool, Key.FREE | Key.FINAL] = False
    """Then train a ResNet of the same MACs in the same way, and report which won."""
    shown_mistakes: Annotated[Whole, Field(le=1000), Key.FREE] = 16
    """`mistakes.html` shows this many of the test images on which the network is furthest off."""
    init_from: Annotated[str | None, Key.FINAL] = None
    """A trained run, or a search, whose weights start this one. Its classifier is kept for the same classes."""
    frozen_stages: Annotated[Whole | None, Key.FAMILY | Key.FROM_DATA | Key.FINAL] = None
    """So many first stages of `timm:NAME` are not trained. Null follows from the model and the images' channels."""
    teacher: Annotated[str | None, Key.STEP] = None
    """A trained run that has this data's classes, from which to distil."""
    teacher_weight: Annotated[Positive, Field(le=1)] = 0.8
    """The share of the loss that is the divergence from the teacher."""
    teacher_temperature: Annotated[Positive, Field(ge=0.01, le=100)] = 2.0
    """Both networks' logits are divided by this, for that divergence."""
    teacher_features: Annotated[NonNegative, Field(le=1000), Key.STEP] = 5.0
    """Weight of the loss that makes the last feature map like one of a pretrained teacher's."""
    from_trial: Annotated[bool, Key.FINAL | Key.CHOOSABLE] = False
    """Start from the weights of the search's winning trial."""
    trial_epochs: Annotated[Count | None, Key.FINAL] = None
    """Train as a trial does, with the whole schedule of `epochs` pressed into this many. A study sets it."""
    sync_bn: Annotated[bool, Key.ROUNDING | Key.FINAL] = False
    """Share BN statistics between ranks."""
    compile: Annotated[bool, Key.ROUNDING | Key.FINAL | Key.STEP] = False
    """Run the network through `torch.compile`."""

    @property
    def length(self) -> int:
        return self.trial_epochs or self.epochs

    def steps_per_epoch(self, images: int) -> int:
        """A last batch of one image joins the batch before it."""
        return max(-(-(images - 1) // self.batch_size), 1)

    def steps(self, per_epoch: int) -> int:
        return self.step_plan[-1][1] if self.step_plan else self.length * per_epoch

    @field_validator("step_plan")
    @classmethod
    def _in_order(cls, plan: tuple[tuple[int, int], ...] | None) -> tuple[tuple[int, int], ...] | None:
        if plan is None:
            return None
        are_within = all(first < later < total for (first, total), (later, _) in pairwise(plan))
        if not (plan and plan[0][0] == 0 and plan[-1][0] < plan[-1][1] and are_within):
            raise ValueError("should begin at step 0, and each later step should lie within the length before it")
        return plan

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.from_trial and self.init_from:
            raise ValueError("from_trial and init_from both give the first weights. Remove one")
        if self.baseline and self.test_every is None:
            raise ValueError("baseline compares test scores, and test_every is null. Set that to 0")
        return self


def _by_dotted_key(vary: Any) -> Any:
    if not isinstance(vary, Mapping):
        raise ValueError("should map keys to lists of values, as in {train.lr: [0.1, 0.05]}")
    dotted: dict[str, Any] = {}
    for key, values in vary.items():
        if isinstance(values, Mapping) and values:
            dotted |= {f"{key}.{inner}": each for inner, each in _by_dotted_key(values).items()}
        elif isinstance(values, list | tuple) and values:
            dotted[key] = values
        else:
            raise ValueError(f"needs a list of one value or more for {key}")
    if math.prod(map(len, dotted.values())) > limits.COMBINATIONS:
        raise ValueError(f"has over {limits.COMBINATIONS:,} combinations")
    return dotted


class StudyConfig(Section):
    searches: Annotated[Count, Key.RISES] = 4
    """Searches, each with its own seed, and as many random cells. With `vary`, the seeds of each combination."""
    vary: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(_by_dotted_key), Key.FREE] = Field(default_factory=dict)
    """`{key: [values]}`. Every combination is searched, retrained and tested."""
    strategies: Annotated[tuple[str, ...], OneOrMore] = ()
    """Compare these strategies: whatever each search finds is retrained in full, and tested."""
    random_search: bool = False
    """Also run random search, for as long as each search took."""
    table_column: str | None = None
    """The column of `search.table` that judges what the searches find. No search sees it."""
    trial_epochs: Count | None = None
    """Epochs of each cell's brief retraining. Null is a sixth of `train.epochs`, rounded up."""
    validation_fraction: Share = 0.1
    """The share of the training images on which the cells are compared."""
    seeds: Annotated[Count, Key.FREE] = 3
    """Full retrainings of the winner, or of each genotype given."""
    baseline: Annotated[bool, Key.FREE] = True
    """Also train a ResNet of the result's MACs, with as many seeds."""
    parallel: Annotated[Count | None, Key.FREE | Key.LOCAL] = None
    """Trials that run at once. Null is one on each local GPU, or one on the CPU. With `slurm`, it is up to 256."""
    slurm: Annotated[dict[str, Any] | None, Key.FREE | Key.LOCAL] = None
    """submitit's parameters, such as `{partition: gpu, timeout_min: 240}`. The study's runs become a job array."""


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a config's values came from."""

    written: frozenset[str] = frozenset()  # the keys that the user gave, and not a recipe, a default or a program
    is_listing: bool = False  # it began as a list of every key, such as a run's, and so takes nothing from a recipe
    recipe: str | None = None  # the shipped one that it is, or extends
    name: str = "run"  # of its file


class Config(Section):
    version: Annotated[Whole, Key.FREE] = Field(default_factory=lambda: CONFIG.version)
    """The config format's version."""
    seed: Annotated[Whole, Key.SEARCH | Key.TRAIN] = 0
    """Decides the initial weights, the search's halves, the order of the data and its augmentation."""
    device: Annotated[str, Key.ROUNDING | Key.LOCAL] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` is CUDA where there is a card."""
    plugins: Annotated[tuple[str, ...], OneOrMore, Key.FREE | Key.LOCAL] = ()
    """Modules or `.py` files to import, which register your own ops, methods, strategies, networks and more."""
    time_limit_minutes: Annotated[Annotated[Positive, Field(le=1e6)] | None, Key.FREE] = None
    """Choose the network's size, the search's effort and the training's steps so that the command ends within this."""
    time_limit_chooses: Annotated[Annotated[tuple[str, ...], OneOrMore] | None, Key.FREE] = None
    """The keys that it may choose. Null is all that it can, but for those that you have set."""
    data: Annotated[DataConfig, Key.SEARCH | Key.TRAIN] = DataConfig()
    search: Annotated[SearchConfig, Key.SEARCH] = SearchConfig()
    model: Annotated[ModelConfig, Key.TRAIN] = ModelConfig()
    train: Annotated[TrainConfig, Key.TRAIN] = TrainConfig()
    study: Annotated[StudyConfig, Key.STUDY] = StudyConfig()
    runtime: Annotated[RuntimeConfig, Key.FREE] = RuntimeConfig()
    _origin: Origin | None = PrivateAttr(None)

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if not 1 <= version <= CONFIG.version:
            raise ValueError(f"this release reads versions 1 to {CONFIG.version}. Upgrade nas")
        return CONFIG.version

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return device

    @field_validator("time_limit_chooses")
    @classmethod
    def _choosable(cls, keys: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if set(keys or ()) - set(choosable := keys_marked(Key.CHOOSABLE)):
            raise ValueError(f"should be among {', '.join(choosable)}")
        return keys

    @property
    def open_keys(self) -> tuple[str, ...]:
        """Those that the time limit may choose."""
        return self.time_limit_chooses or ()

    def __eq__(self, other: object) -> bool:
        """Configs of the same values are equal, wherever those came from."""
        return isinstance(other, Config) and vars(self) == vars(other)

    @property
    def written(self) -> frozenset[str]:
        return self.origin.written

    @property
    def origin(self) -> Origin:
        if self._origin:
            return self._origin
        given = self.model_dump(exclude_unset=True)
        sections = {name: keys for name, keys in given.items() if isinstance(keys, dict)}
        dotted = {f"{name}.{key}" for name, keys in sections.items() for key in keys}
        return Origin(frozenset(given.keys() - sections | dotted))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """The values that `update` gives count as written, so they yield to no stored run and to no time limit."""
        copy = super().model_copy(update=update, deep=deep)
        if not update:
            return copy
        after = copy.flat()
        edited = {key for key, value in self.flat().items() if key in update or after.get(key) != value}
        copy._origin = replace(self.origin, written=self.written | edited)
        if "time_limit_chooses" in update or not edited & {*self.open_keys}:
            return copy
        return copy.model_copy(update={"time_limit_chooses": tuple(key for key in self.open_keys if key not in edited)})

    def with_origin(self, origin: Origin) -> "Config":
        copy = self.model_copy()
        copy._origin = origin
        return copy

    def settings_of(self, stage: Stage) -> StageConfig:
        return {"search": self.search, "train": self.train}[stage]

    def flat(self, as_json: bool = False) -> dict[str, Any]:
        """Every value under its dotted key."""
        values: dict[str, Any] = {}
        for name, value in self:
            if isinstance(value, Section):
                items = value.model_dump(mode="json").items() if as_json else value
                values |= {f"{name}.{key}": item for key, item in items}
            else:
                values[name] = value
        return values

    def updated(self, changes: dict[str, Any]) -> "Config":
        """A copy with new values for these dotted keys."""
        values = self.model_dump()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
        return Config.model_validate(values).with_origin(self.origin)


def _fields(section: type[Section], prefix: str = "", shared: Key = _UNMARKED) -> Iterator[tuple[str, Any, Key]]:
    for name, field in section.model_fields.items():
        marks = reduce(or_, (mark for mark in field.metadata if isinstance(mark, Key)), shared)
        if isinstance(field.default, Section):
            yield from _fields(type(field.default), f"{name}.", marks)
        else:
            yield prefix + name, field.annotation, marks


MARKS = {key: marks for key, _, marks in _fields(Config)}
TEXT_KEYS = [key for key, annotation, _ in _fields(Config) if annotation == str | None]
DEFAULTS = Config().flat()


def keys_marked(marks: Key, section: str = "") -> list[str]:
    """Those with any of `marks`, in the schema's order."""
    return [key for key in MARKS if MARKS[key] & marks and key.startswith(section)]
