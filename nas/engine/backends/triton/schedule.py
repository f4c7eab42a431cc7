"""What the forward and the backward pass share: a list of steps, and the rows of their tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.kernels.mixing import mix_rows
from nas.engine.backends.triton.launching import Buffers, Launch, Step
from nas.engine.backends.triton.placement import Block, Placement, Rows, Unit, grouped
from nas.engine.backends.triton.tables import Fields, Row, Table, tiled
from nas.ops.plan import Sink
from nas.ops.structure import Kind

SPANS_AT_ONCE = 128  # in the kernels that join the spans' sums


class Schedule:
    def __init__(self, placement: Placement, device: torch.device, dropping: bool) -> None:
        self.placement, self.vector, self.tiles = placement, placement.vector, placement.tiles
        self.device, self.dropping = device, dropping
        self.steps: list[Step] = []

    def run(self, buffers: Buffers) -> None:
        for step in self.steps:
            step(buffers)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def launch(
        self,
        kernel: Any,
        table: Table,
        columns: int,
        elements: int = 0,
        aliases: Mapping[str, str] | None = None,
        by_span: bool = True,
        **numbers: int,
    ) -> None:
        programs = table.tiles * (self.tiles.spans(columns) if by_span else 1)
        fixed: dict[str, Any] = {name: self.tensor(array) for name, array in table.arrays.items()}
        fixed |= {"columns": columns, "pixels": columns // self.placement.output.images, "DROPPING": self.dropping}
        fixed |= {"ROWS": table.rows, "SPAN": self.tiles.span_for(columns), **numbers}
        self.steps.append(Launch(kernel, programs, fixed, aliases or {}, table.arrays, elements))

    def mix(self, buffer: str, reads: Mapping[int, Sequence[Fields]], columns: int, through: Mapping[int, int]) -> None:
        """Each row of `buffer` that `reads` names becomes the sum of its reads."""
        rows = [Row({"target": target, "through": through.get(target, -1)}, own) for target, own in reads.items()]
        if rows:
            table = tiled(rows, self.tiles, ("source", "gain", "offset", "weight", "keep"))
            touched = len(rows) + table.distinct("read_source") + table.distinct("row_through")
            self.launch(mix_rows, table, columns, touched * columns, {"rows_of": buffer})

    def factors(self, sink: Sink) -> Fields:
        return {"weight": sink.weight, "keep": sink.keep if self.dropping else -1}

    def product_step(self, side: int, columns: int) -> int:
        return min(self.tiles.product_area // side, self.tiles.span_for(columns))


def block_rows(block: Block, of_result: Callable[[Unit, int], Fields], **shared: int) -> list[Row]:
    """Row i of a narrow block's tile names both its i-th filtered row and its i-th result."""
    filtered = [unit.middle.row(index) for unit in block.units for index in range(unit.middle.channels)]
    results = [
        {"result": unit.result.row(index), "channel": unit.channel(index), **of_result(unit, index)}
        for unit in block.units
        for index in range(unit.result.channels)
    ]
    filtered += [-1] * (len(results) - len(filtered))
    results += [{}] * (len(filtered) - len(results))
    shared["matrix"] = block.start
    return [Row({"filtered": row, **result}, (), shared) for row, result in zip(filtered, results, strict=True)]


def by_input(units: Iterable[Unit]) -> list[list[Unit]]:
    """One launch of a window kernel reads one buffer, of one size and at one stride."""
    return grouped(units, lambda unit: (unit.source.buffer, unit.source.columns, unit.stage.stride))


def sides(rows: Rows) -> dict[str, Any]:
    return {"height": rows.height, "width": rows.width}


def pool_shape(unit: Unit) -> Fields:
    return {"size": unit.stage.kernel, "is_max": unit.stage.kind == Kind.MAX_POOL}


def filter_shape(unit: Unit) -> Fields:
    return {"size": unit.stage.kernel, "dilation": unit.stage.dilation, "rectified": unit.stage.rectified}


def place_of(starts: Mapping[Any, int], unit: Unit, index: int) -> int:
    """Of a BN's scale or shift in the weight vector, if it has one."""
    return starts[unit.stage] + index if unit.stage in starts else -1
