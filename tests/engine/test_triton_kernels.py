"""The Triton kernels against plain PyTorch, with a card's tiles: on the card if there is one, else interpreted."""

from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import pytest
import torch
import user_ops  # noqa: F401
from support import assert_ran, needs_interpreter
from torch import nn

import nas
from nas.engine import build_engine
from nas.engine.backends.triton.tiles import as_on_card
from nas.ops import OP_LISTS, OpContext
from nas.ops.plan import Mixing, plain_engine
from nas.runtime.precision import full_float32
from nas.spaces.darts.derived import DerivedCell
from nas.spaces.darts.skeleton import Slot
from nas.spaces.darts.supernet import CellSpace, SearchCell
from nas.spaces.mobile.blocks import Block, Place
from nas.spaces.nb201.cells import FixedCell, MixedCell

triton = pytest.importorskip("triton")
tl = triton.language

from memory_checker import MemoryFault, checked_memory  # noqa: E402


class Case(NamedTuple):
    ops: tuple  # a derived cell's edges, two to a node; or a search cell's candidates
    channels: int
    shape: tuple  # images, height, width
    dtype: torch.dtype = torch.float64
    stride: int = 1
    divisor: int = 0  # of a search cell's channels; 0 for a derived cell
    nodes: int = 1
    mean: float = 0
    after_reduction: bool = False
    card: int = 90
    target: int = 16  # the width whose fan-in a search's optimal ops take
    backend: str = "triton"
    family: str = "cells"  # a mobile block widens by `nodes` - 1 channels
    running: tuple | None = None  # the candidates that run on each edge of a search cell


F32, F16, SLOW = torch.float32, torch.float16, pytest.mark.slow
POOLS = ("max_pool_3x3", "avg_pool_3x3")
QUICK_CASES = {
    "odd sizes": Case(("sep_conv_3x3", "avg_pool_3x3"), 3, (3, 5, 7)),
    "odd sizes at stride 2": Case(("dil_conv_3x3", "max_pool_3x3"), 3, (3, 7, 5), stride=2, after_reduction=True),
    "one pixel": Case(("dil_conv_3x3", "max_pool_3x3"), 2, (5, 1, 1)),
    "several spans, a large mean": Case(("skip_connect", "dil_conv_3x3"), 2, (3, 13, 15), F32, mean=1000),
    "half precision": Case(("dil_conv_3x3", "avg_pool_3x3"), 3, (4, 6, 6), F16),
    "partial channels": Case(("none", "skip_connect", "max_pool_3x3", "dil_conv_3x3"), 4, (2, 4, 5), divisor=2),
    "a mobile block": Case(("mb2_3x3",), 3, (2, 4, 5), family="mobile"),
}
SLOW_CASES = {
    "circular": Case(("sep_circle_conv_5x5", "dil_circle_conv_5x5"), 5, (2, 9, 6)),
    "circular at stride 2": Case(("sep_circle_conv_5x5", "dil_circle_conv_5x5"), 3, (2, 9, 6), stride=2),
    "optimal separable": Case(("opt_sep_conv_3x3", "opt_dil_conv_3x3"), 11, (2, 4, 3)),
    "optimal separable at stride 2": Case(("opt_dil_conv_3x3", "skip_connect"), 10, (2, 5, 4), stride=2),
    "optimal separable 5×5": Case(("opt_sep_conv_5x5", "skip_connect"), 6, (2, 3, 5), stride=2, target=100, divisor=1),
    "strips in several programs": Case(("sep_conv_5x5", "dil_conv_5x5"), 2, (19, 5, 9)),
    "pools in several programs": Case(POOLS, 2, (19, 5, 9), divisor=1),
    "7×7": Case(("dil_conv_7x7", "conv_7x1_1x7"), 2, (2, 8, 3)),
    "7×7 at stride 2": Case(("mb1_7x7",), 2, (2, 9, 6), stride=2, family="mobile"),
    "to one pixel": Case(("sep_conv_3x3", "avg_pool_3x3"), 3, (6, 2, 1), stride=2),
    "one pixel at stride 2": Case(("skip_connect", "max_pool_3x3"), 3, (6, 1, 1), stride=2, after_reduction=True),
    "one channel": Case(("sep_conv_3x3", "avg_pool_3x3"), 1, (3, 4, 4)),
    "a chain of nodes": Case((*POOLS, *POOLS, "dil_conv_3x3", "skip_connect"), 3, (2, 3, 4), nodes=3),
    "several spans at stride 2": Case(("dil_conv_3x3", "max_pool_3x3"), 2, (5, 21, 23), stride=2),
    "the wider block": Case(("dil_conv_3x3", "skip_connect"), 19, (2, 3, 3), F32),
    "wide products": Case(("dil_conv_3x3", "skip_connect"), 33, (2, 3, 3)),
    "wide products over several spans": Case(("skip_connect", "skip_connect"), 34, (7, 13, 12), F32),
    "wide products in half precision": Case(("dil_conv_3x3", "skip_connect"), 66, (3, 2, 3), F16),
    "cuBLAS": Case(("dil_conv_3x3", "skip_connect"), 33, (2, 3, 3), backend="triton_cublas"),
    "the wider block in half precision": Case(("dil_conv_3x3", "skip_connect"), 36, (3, 4, 3), F16),
    "cuBLAS in half precision": Case(
        ("dil_conv_3x3", "skip_connect"), 33, (3, 4, 3), F16, after_reduction=True, card=75, backend="triton_cublas"
    ),
    "a large mean in half precision": Case(("dil_conv_3x3", "avg_pool_3x3"), 2, (3, 13, 15), F16, mean=30),
    "search at stride 2": Case((*POOLS, "skip_connect", "sep_conv_3x3"), 6, (2, 5, 6), stride=2, divisor=3),
    "a node that nothing feeds": Case(
        ("none", "max_pool_3x3"), 2, (4, 8, 8), stride=2, divisor=1, nodes=2, running=((0,), (0,), (1,), (1,), (1,))
    ),
    "search with a user's op": Case(("across", "avg_pool_3x3", "dil_conv_3x3"), 2, (2, 4, 5), divisor=1, nodes=2),
    "search in half precision": Case((*POOLS, "dil_conv_3x3"), 4, (4, 6, 5), F16, divisor=2),
    "search with a large mean": Case((*POOLS, "skip_connect"), 2, (3, 13, 15), F32, divisor=1, mean=1000),
    "a mobile block at stride 2": Case(("mb3_circle_5x5",), 3, (2, 7, 5), stride=2, nodes=3, family="mobile"),
    "a wide optimal mobile block": Case(("mb6_opt_3x3",), 6, (2, 3, 3), nodes=2, family="mobile"),
    "a mobile block in half precision": Case(("mb1_3x3",), 4, (4, 5, 6), F16, family="mobile"),
    "mobile search": Case(("skip_connect", "mb1_3x3", "mb2_opt_3x3"), 3, (2, 4, 3), divisor=1, family="mobile"),
    "mobile search at stride 2": Case(("skip_connect", "mb2_3x3"), 2, (3, 5, 6), stride=2, divisor=1, family="mobile"),
    "nb201": Case(
        ("none", "dil_conv_3x3", "nor_conv_1x1", "avg_pool_3x3", "none", "skip_connect"), 2, (2, 4, 3), family="nb201"
    ),
    "nb201 search": Case(
        ("none", "skip_connect", "nor_conv_1x1", "dil_conv_3x3"), 4, (2, 3, 3), divisor=2, family="nb201"
    ),
    "the full space": Case(OP_LISTS["full"], 4, (2, 4, 3), divisor=2),
}
CASES = QUICK_CASES | SLOW_CASES


def cell_of_one_input(case):
    context = OpContext(searching=case.divisor > 0)
    if case.family == "mobile":
        place = Place(case.channels, case.channels + case.nodes - 1, case.stride)
        return Block(case.ops, place, context, 0 if case.divisor else None)
    if case.divisor:
        return MixedCell(case.ops, case.divisor, case.channels, context)
    return FixedCell(case.ops, case.channels, context)


def build(case):
    """A cell, its inputs, and its own argument, in float64."""
    torch.manual_seed(0)
    slot = Slot((case.channels + 1, case.channels + 2), case.channels, case.stride == 2, case.after_reduction)
    images, height, width = case.shape
    if case.family != "cells":
        cell = cell_of_one_input(case)
        argument = [torch.rand(cell.mixing_shape), torch.rand(cell.mixing_shape[0]) + 0.5] if case.divisor else []
    elif case.divisor:
        cell = SearchCell(
            slot, CellSpace(case.ops, case.nodes, case.divisor), OpContext(True, target_channels=case.target)
        )
        argument = [torch.rand(len(cell.edges), len(case.ops)), torch.rand(len(cell.edges)) + 0.5]
    else:
        edges = [(op, edge % 2 * (1 + edge // 2)) for edge, op in enumerate(case.ops)]
        concat = range(2, 2 + case.nodes)
        cell = DerivedCell(slot, nas.Genotype(edges, concat, edges, concat), OpContext())
        argument = [(torch.arange(len(edges) * images).view(-1, images) % 3 > 0) * 1.5]
    for norm in cell.modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.affine:
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    sides = (2 * height - 1, 2 * width) if case.after_reduction else (height, width)
    inputs = [
        torch.randn(images, slot.input_channels[0], *sides),
        torch.randn(images, slot.input_channels[1], height, width),
    ]
    inputs = inputs if case.family == "cells" else [torch.randn(images, case.channels, height, width)]
    return cell.double(), [(x + case.mean).to(case.dtype).double() for x in inputs], [x.double() for x in argument]


def results(case, engine, dtype, device):
    cell, inputs, argument = build(case)
    stored = torch.promote_types(dtype, F32)
    cell, inputs = cell.to(device, stored), [x.to(device, dtype).requires_grad_() for x in inputs]
    argument = [x.to(device, stored).requires_grad_(case.divisor > 0) for x in argument]
    with torch.autocast(device, dtype) if dtype.itemsize == 2 else nullcontext():
        output = engine(cell, *inputs, Mixing(*argument, case.running) if case.divisor else next(iter(argument), None))
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    wanted = dict(zip(("older", "newer"), inputs, strict=False)) | dict(cell.named_parameters())
    wanted |= dict(zip(("alpha", "beta"), argument, strict=True)) if case.divisor else {}
    gradients = torch.autograd.grad(output, list(wanted.values()), direction, materialize_grads=True)
    found = {"output": output, **{f"gradient of {name}": x for name, x in zip(wanted, gradients, strict=True)}}
    if not case.divisor:
        with torch.no_grad():
            found["evaluated"] = engine(cell.eval(), *(x.to(stored) for x in inputs), None)
    return {name: x.detach().cpu().double() for name, x in (found | cell.state_dict()).items()}


def assert_equals_pytorch(case, device):
    """Below float64, ours may be as far from the exact answer as a few times PyTorch's own rounding."""
    engine = build_engine(case.backend)
    ours, rounded = (results(case, own, case.dtype, device) for own in (engine, plain_engine))
    exact = results(case, plain_engine, torch.float64, "cpu")
    assert_ran(engine, case.backend)
    assert ours.keys() == exact.keys()
    # A mean is known to ε·mean. A variance from sums of x and x² would be off by ε·mean², and fail.
    floor = 1e-9 if case.dtype == torch.float64 else max(case.mean, 20) * torch.finfo(case.dtype).eps
    for name, right in exact.items():
        meets_the_mean = name in ("gradient of pre0.conv.weight", "gradient of pre1.conv.weight")  # as Σ dy·x
        scale = max(right.norm(), 1) * (max(case.mean / 4, 1) if meets_the_mean else 1)
        allowed = 4 * (rounded[name] - right).norm() + floor * scale
        assert (ours[name] - right).norm() <= allowed, name
    return ours


@contextmanager
def poisoned_memory():
    """In this mode PyTorch fills new tensors with NaN, so a result that leans on a row's padding shows it."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@needs_interpreter
@pytest.mark.parametrize("name", [*QUICK_CASES, *(pytest.param(name, marks=SLOW) for name in SLOW_CASES)])
def test_interpreted_kernels_equal_pytorch_and_touch_memory_safely(name):
    with as_on_card(CASES[name].card), poisoned_memory(), checked_memory() as launches:
        assert_equals_pytorch(CASES[name], "cpu")
    assert launches
    assert all(launch.accesses for launch in launches)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_kernels_on_the_card_equal_pytorch_and_repeat_their_bits(name, dtype):
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bfloat16")
    case = CASES[name]._replace(dtype=dtype, mean=min(CASES[name].mean, 0.03 / torch.finfo(dtype).eps))
    with full_float32(torch.device("cuda")), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        ours = assert_equals_pytorch(case, "cuda")
        torch.testing.assert_close(results(case, build_engine(case.backend), dtype, "cuda"), ours, rtol=0, atol=0)


@needs_interpreter
@pytest.mark.parametrize("op", ["max_pool_3x3", "dil_conv_3x3"])
def test_kernels_do_not_hide_nan(op):
    cell, inputs, _ = build(Case((op, "skip_connect"), 2, (2, 6, 6)))
    inputs[0][0, 0, 3, 3] = torch.nan
    fused = build_engine("triton")
    with torch.no_grad():
        ours, theirs = (engine(cell.eval(), *inputs, None).isnan() for engine in (fused, plain_engine))
    assert_ran(fused, "triton")
    assert torch.equal(ours, theirs)
    assert 0 < ours.sum() < ours.numel() / 2


@needs_interpreter
def test_more_parts_than_a_program_joins_at_once():
    with as_on_card(90, parts=2, span=64):
        assert_equals_pytorch(Case(("skip_connect", "skip_connect"), 2, (5, 21, 21)), "cpu")


def test_offsets_past_32_bits_stay_whole():
    from nas.engine.backends.triton.launching import listening

    cell, offsets = build(Case(("sep_conv_3x3", "max_pool_3x3"), 4, (2, 3, 3)))[0].to("meta"), []
    inputs = [torch.empty(8192, channels, 112, 112, device="meta").double() for channels in cell.slot.input_channels]
    with as_on_card(90), listening(lambda launch, _: offsets.append(launch.fixed.get("row_target"))):
        output = (engine := build_engine("triton"))(cell, *inputs, None)
    assert_ran(engine, "triton")
    assert output.untyped_storage().nbytes() // 8 > 2**31
    assert {table.dtype for table in offsets if table is not None} == {torch.int64}


@triton.jit
def copy_blocks(source, target, read_step, write_step, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    value = tl.load(source + tl.program_id(0) * read_step + lanes)
    tl.store(target + tl.program_id(0) * write_step + lanes, value)


@triton.jit
def reread(numbers, BLOCK: tl.constexpr):
    tl.store(numbers + tl.arange(0, BLOCK), 1)
    tl.load(numbers + BLOCK - 1 - tl.arange(0, BLOCK))


@needs_interpreter
@pytest.mark.parametrize(
    ("in_place", "read_step", "write_step", "fault"),
    [
        (False, 4, 4, None),
        (True, 4, 4, None),
        (False, 5, 4, "out of bounds"),
        (False, 4, -1, "out of bounds"),
        (False, 4, 3, "written by two programs"),
        (True, 3, 4, "read by one program and written by another"),
    ],
)
def test_the_checker_catches_planted_faults(in_place, read_step, write_step, fault):
    source = torch.arange(8.0)
    target = source if in_place else torch.zeros(8)
    with pytest.raises(MemoryFault, match=fault) if fault else nullcontext(), checked_memory():
        copy_blocks[(2,)](source, target, read_step, write_step, BLOCK=4)
    assert fault or target.tolist() == list(range(8))


@needs_interpreter
def test_the_checker_catches_a_program_that_reads_back_its_own_store():
    with pytest.raises(MemoryFault, match="reads back"), checked_memory():
        reread[(1,)](torch.zeros(4), BLOCK=4)
