"""Splits, the order of the data, and augmentation."""

from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as vision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CPU, TINY, metrics
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset
from torchvision import transforms

import nas
from nas.common.seeds import uniform_draws
from nas.config import DataConfig
from nas.data.augmentation import DRAWS, Augmentation, Normalisation
from nas.data.batches import Sharing, Stream, evaluation_batches
from nas.data.color_jitter import jitter_colors
from nas.data.decoding import CROP_DRAWS, Decoder
from nas.data.opening import open_data
from nas.data.sources import ArraySource
from nas.data.splits import Split


def split_of(counts):
    labels = np.repeat(np.arange(len(counts)), counts)  # sorted by class
    return Split.whole(ArraySource(torch.empty(0), labels))


def numbered(count):
    """Data in which an image's pixels are its number."""
    dataset = TensorDataset(torch.arange(count).float().view(-1, 1, 1, 1).expand(-1, 1, 2, 2), torch.arange(count) % 2)
    config = nas.load_config({"data": {"name": "custom", "mean": 0, "std": 1, "padding": 0}})
    others = TensorDataset(dataset.tensors[0] + 0.25, dataset.tensors[1])  # no copies
    data = open_data(config, CPU.device, datasets=(dataset, others))[1]
    data.hold_in_memory(["train", "test"])
    return data


def numbers(stream, first, last):
    return [
        [int(x) for piece in batch.pieces if piece.share for x in piece.images[:, 0, 0, 0]]
        for batch in stream.batches(first, last)
    ]


@given(
    counts=st.lists(st.integers(2, 60), min_size=2, max_size=6),
    fractions=st.sampled_from([(0.5, 0.5), (0.1, 0.025), (0.9, 0.1)]),
)
def test_every_class_is_in_both_halves(counts, fractions):
    halves = split_of(counts).halves(*fractions, seed=0)
    assert not set(halves[0].indices) & set(halves[1].indices)
    for half, fraction in zip(halves, fractions, strict=True):
        sizes = np.bincount(half.labels, minlength=len(counts))
        assert sizes.min() >= 1
        assert np.abs(sizes - fraction * np.array(counts)).max() <= 1


def test_the_halves_follow_the_seed():
    first, again, other = (split_of([1000, 1000]).halves(0.1, 0.025, seed)[0].indices.tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_the_limit_is_balanced():
    assert np.bincount(split_of([100, 2, 50]).limited(21, seed=0).labels).tolist() == [10, 2, 9]


@pytest.mark.parametrize(("count", "sizes"), [(20, [8, 8, 4]), (17, [8, 9]), (5, [5]), (2, [2])])
def test_each_image_comes_once_in_a_pass_and_no_batch_has_one_image(count, sizes):
    data = numbered(count)
    stream = Stream(data, data.splits["train"], 8, 0, data.augmentation(), Sharing())
    batches = numbers(stream, 0, 2 * len(sizes))
    assert [len(batch) for batch in batches] == 2 * sizes
    passes = [np.concatenate(part).tolist() for part in (batches[: len(sizes)], batches[len(sizes) :])]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(count))
    assert count < 10 or passes[0] != passes[1]
    assert numbers(stream, 1, 2 * len(sizes)) == batches[1:]


@pytest.mark.parametrize(("ranks", "accumulation"), [(2, 1), (3, 2), (8, 1)])
def test_ranks_share_a_batch_without_loss(ranks, accumulation):
    data = numbered(35)
    streams = [
        Stream(data, data.splits["train"], 16, 0, data.augmentation(), Sharing(rank, ranks, accumulation))
        for rank in range(ranks)
    ]
    whole = numbers(Stream(data, data.splits["train"], 16, 0, data.augmentation(), Sharing()), 0, 3)
    for step in range(3):
        assert sorted(x for stream in streams for x in numbers(stream, step, step + 1)[0]) == sorted(whole[step])
        pieces = [piece for stream in streams for piece in next(stream.batches(step, step + 1)).pieces]
        assert sum(piece.share for piece in pieces) == pytest.approx(1)
        assert min(len(piece.images) for piece in pieces) >= 2
    tested = [x for rank in range(ranks) for x, _ in evaluation_batches(data, data.splits["test"], 4, rank, ranks)]
    assert sorted((torch.cat(tested)[:, 0, 0, 0] - 0.25).tolist()) == list(range(35))


@pytest.mark.parametrize("fractions", [(0.8, 0.2), (0.2, 0.8)])
def test_the_shorter_half_cycles(fractions, tmp_path):
    shares = [f"search.weight_fraction={fractions[0]}", f"search.arch_fraction={fractions[1]}"]
    nas.search("quickstart", [*TINY, "data.limit=50", "search.epochs=1", *shares], out=tmp_path)
    assert metrics(tmp_path)[0]["steps"] == 5


def test_draws_are_uniform_and_depend_on_the_index_alone():
    draws = uniform_draws(5, np.arange(20_000), 3)
    assert np.array_equal(draws[[7, 3]], uniform_draws(5, np.array([7, 3]), 3))
    assert np.abs(np.histogram(draws, 10, (0, 1))[0] / 6000 - 1).max() < 0.05
    assert np.abs(np.corrcoef(np.c_[draws[1:], draws[:-1]].T) - np.eye(6)).max() < 0.03


def test_crop_and_flip_give_every_window_of_the_black_padded_image():
    image = torch.randint(1, 256, (3, 5, 7), dtype=torch.uint8)
    unit = Normalisation(DataConfig(mean=0, std=1, range="bytes"), torch.device("cpu"))
    results = Augmentation(unit, padding=2, flip=True)(
        image.expand(600, -1, -1, -1), uniform_draws(0, np.arange(600), DRAWS)
    )
    windows = [F.pad(image / 255, (2, 2, 2, 2))[:, y : y + 5, x : x + 7] for y in range(5) for x in range(5)]
    assert {x.numpy().tobytes() for x in results} == {x.numpy().tobytes() for w in windows for x in (w, w.flip(2))}


@pytest.mark.parametrize(("padding", "kept"), [(2, 2), (9, 4)])
def test_a_reflected_margin_gives_every_window_of_numpys_reflection(padding, kept):
    image, draws = torch.rand(3, 5, 7), uniform_draws(0, np.arange(900), DRAWS)
    results = Augmentation(lambda x: x, padding, reflects=True)(image.expand(900, -1, -1, -1), draws)
    padded = np.pad(image.numpy(), [(0, 0), (kept, kept), (kept, kept)], "reflect")
    windows = [padded[:, y : y + 5, x : x + 7] for y in range(2 * kept + 1) for x in range(2 * kept + 1)]
    assert {x.numpy().tobytes() for x in results} == {window.tobytes() for window in windows}


def test_cutout_is_a_square_centred_anywhere_after_normalising():
    results = Augmentation(lambda x: x + 1, cutout=4)(
        torch.zeros(800, 1, 6, 8), uniform_draws(0, np.arange(800), DRAWS)
    )
    expected = set()
    for y in range(6):
        for x in range(8):
            mask = np.ones((6, 8), np.float32)
            mask[max(y - 2, 0) : y + 2, max(x - 2, 0) : x + 2] = 0
            expected.add(mask.tobytes())
    assert {image.numpy().tobytes() for image in results} == expected


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("count", [1, 48])
def test_colour_jitter_equals_torchvisions(channels, count):
    torch.manual_seed(0)
    images, strengths = torch.rand(count, channels, 6, 5), 2 * uniform_draws(0, np.arange(count), 4) - 1
    images[0, :, 0] = 0.5  # grey has no hue
    order = np.array([*permutations(range(4))] * 2)[:count]
    changes = [vision.adjust_brightness, vision.adjust_contrast, vision.adjust_saturation, vision.adjust_hue]
    for ours, image, strength, kinds in zip(
        jitter_colors(images, strengths, order), images, strengths.tolist(), order, strict=True
    ):
        for kind in kinds:
            image = changes[kind](image, 0.2 * strength[kind] if kind == 3 else 1 + 0.4 * strength[kind])
        torch.testing.assert_close(ours, image, atol=1e-3, rtol=0)


def test_colour_jitter_takes_a_fixed_number_of_launches_and_never_reads_the_device():
    class Counted(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.launches += not operator.is_view
            return operator(*args, **(kwargs or {}))

    counts = set()
    for size in (4, 128, 512):
        images, draws = torch.empty(size, 3, 8, 8, device="meta"), uniform_draws(0, np.arange(size), 8)
        with Counted() as counted:  # the meta device has no values to read
            jitter_colors(images, draws[:, :4], draws[:, 4:].argsort(axis=1))
        counts.add(counted.launches)
    assert len(counts) == 1 and counts.pop() <= 50


def gradient_image(width, height):
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.dstack([x, y, x]).round().astype(np.uint8))


@pytest.mark.parametrize("size", [(500, 375), (300, 1400)])
def test_the_test_crop_equals_torchvisions(size, tmp_path):
    image = gradient_image(*size)
    image.save(tmp_path / "photo.jpg", quality=98)
    expected = vision.pil_to_tensor(transforms.CenterCrop(224)(transforms.Resize(256)(image))).float()
    for picture in (image, tmp_path / "photo.jpg", vision.pil_to_tensor(image)):
        assert (Decoder((224, 224), 3, "resized")(picture) - expected).abs().mean() < 1


def test_random_resized_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    image, decoder = gradient_image(100, 60), Decoder((32, 32), 3, "resized")

    def extents(crops):
        crops = torch.stack(crops)[:, :2].float().flatten(2) / 255
        values = torch.cat([crops.amin(2), crops.amax(2) - crops.amin(2)], dim=1)
        return torch.stack([values.mean(0), values.std(0)])

    ours = extents([decoder(image, draws) for draws in uniform_draws(0, np.arange(1500), CROP_DRAWS)])
    theirs = extents([vision.pil_to_tensor(transforms.RandomResizedCrop(32)(image)) for _ in range(1500)])
    torch.testing.assert_close(ours, theirs, atol=0.025, rtol=0)
