"""What the forward and the backward pass share: a list of steps, their tables, and the room for their sums."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nas.engine.backends.triton.forms import Form, form_of, phases_of, with_companions
from nas.engine.backends.triton.kernels.mixing import mix_rows
from nas.engine.backends.triton.launching import Buffers, Launch, Step
from nas.engine.backends.triton.placement import Placement, Unit, aligned, grouped
from nas.engine.backends.triton.tables import Fields, Row, Table, tiled, upload
from nas.ops.plan import Sink


class Parts(NamedTuple):
    """Where the sums over the batch lie that a launch leaves for a unit."""

    start: int
    per_channel: int
    size: int  # of a part

    def of(self, channel: int) -> int:
        return self.start + channel * self.per_channel * self.size


class Schedule:
    """A subclass adds its steps, and then calls `close`."""

    def __init__(self, placement: Placement, device: torch.device, dropping: bool) -> None:
        self.placement, self.vector, self.tiles = placement, placement.vector, placement.tiles
        self.device, self.dropping = device, dropping
        self.steps: list[Step] = []
        self.sums_size = 0
        self.sums_of_next_launch = 0  # how many it will write, for the count of bytes
        self.constants: Buffers = {}

    def close(self, **arrays: np.ndarray) -> None:
        """Uploads the tables, and `arrays` with them, which become the `constants`."""
        owners = [(self.constants, arrays), *((s.fixed, s.tables) for s in self.steps if isinstance(s, Launch))]
        tensors = iter(upload([array for _, own in owners for array in own.values()], self.device))
        for uploaded, own in owners:
            uploaded.update({name: next(tensors) for name in own})

    def run(self, buffers: Buffers) -> None:
        for step in self.steps:
            step(buffers)

    def reserve(self, size: int, written: int | None = None) -> int:
        """Room in `sums`, for the next launch to fill."""
        start = self.sums_size
        self.sums_size += aligned(size)
        self.sums_of_next_launch += size if written is None else written
        return start

    def reserve_parts(self, channels: int, count: int, size: int) -> Parts:
        return Parts(self.reserve(channels * count * size), count, size)

    def launch(
        self,
        kernel: Any,
        table: Table,
        parts: int = 1,
        elements: int = 0,
        aliases: Mapping[str, str] | None = None,
        sums_read: int = 0,
        warps: int = 1,
        **numbers: Any,
    ) -> None:
        """Each tile gets a program for each of `parts`. `elements` are the activations' that it reads or writes."""
        fixed = {"tiles": table.tiles, "images": self.placement.output.images, "ROWS": table.rows}
        fixed |= {"keep_pitch": self.placement.keep_pitch, **numbers}
        sums, self.sums_of_next_launch = sums_read + self.sums_of_next_launch, 0
        self.steps.append(
            Launch(kernel, table.tiles * parts, warps, fixed, aliases or {}, table.arrays, elements, sums)
        )

    def spans(self, columns: int) -> int:
        return -(-columns // self.tiles.span_for(columns))

    def launch_by_span(
        self,
        kernel: Any,
        table: Table,
        columns: int,
        rows: int,
        aliases: Mapping[str, str] | None = None,
        **numbers: Any,
    ) -> None:
        span = self.tiles.span_for(columns)
        self.launch(kernel, table, self.spans(columns), rows * columns, aliases, columns=columns, SPAN=span, **numbers)

    def mix(
        self, buffers: tuple[str, str], reads: Mapping[int, Sequence[Fields]], columns: int, through: Mapping[int, int]
    ) -> None:
        """Each row of the first buffer that `reads` names becomes the sum of its reads, which may be in the second."""
        rows = [Row({"target": target, "through": through.get(target, -1)}, own) for target, own in reads.items()]
        if rows:
            table = tiled(rows, self.tiles, ("source", "gain", "offset", "weight", "keep"))
            touched = len(rows) + table.distinct("read_source") + table.distinct("row_through")
            self.launch_by_span(mix_rows, table, columns, touched, {"rows_of": buffers[0], "elsewhere": buffers[1]})

    def factors(self, sink: Sink) -> Fields:
        return {"weight": sink.weight, "keep": sink.keep if self.dropping else -1}


class Windows:
    """One launch of a kernel of filters or pools. Its units read one buffer, of one size, at one stride and step."""

    def __init__(self, schedule: Schedule, units: Sequence[Unit]) -> None:
        self.schedule, self.units, self.source = schedule, units, units[0].source
        self.lanes = schedule.tiles.fitted(schedule.tiles.lanes, max(map(_strips, units)))
        self.rows: list[tuple[Form, Row]] = []

    @classmethod
    def of(cls, schedule: Schedule, units: Iterable[Unit]) -> list["Windows"]:
        alike = grouped(
            units, lambda unit: (unit.source.buffer, unit.source.columns, unit.stage.stride, form_of(unit.stage).step)
        )
        return [cls(schedule, own) for own in alike]

    def parts(self, unit: Unit) -> int:
        return -(-_strips(unit) // self.lanes)

    def add(self, unit: Unit, fields: Fields, reads: Sequence[Fields] = (), learning: bool = False) -> None:
        stage, shared = unit.stage, {"parts": self.parts(unit)}
        if not unit.is_pool:
            shared |= {"dilation": stage.dilation, "phases": phases_of(stage), "rectified": stage.rectified}
        self.rows.append((form_of(stage, not unit.is_pool and len(reads) != 1, learning), Row(fields, reads, shared)))

    def launch(self, kernel: Any, like_source: Sequence[str], like_result: Sequence[str], **aliases: str) -> None:
        """The two lists name the arrays whose rows it touches, by those rows' size."""
        forms = with_companions({form for form, _ in self.rows})
        rows = [row._replace(shared=row.shared | {"form": forms.index(form)}) for form, row in self.rows]
        read_fields = [name.removeprefix("read_") for name in kernel.arg_names if name.startswith("read_")]
        table, source, first = tiled(rows, self.schedule.tiles, read_fields), self.source, self.units[0]
        elements = sum(map(table.distinct, like_source)) * source.columns
        elements += sum(map(table.distinct, like_result)) * first.result.columns
        shape = {"height": source.height, "width": source.width, "stride": first.stage.stride}
        parts = max(map(self.parts, self.units))
        self.schedule.launch(kernel, table, parts, elements, aliases, FORMS=forms, LANES=self.lanes, **shape)


def _strips(unit: Unit) -> int:
    return unit.result.images * form_of(unit.stage).strips(unit.result.width, phases_of(unit.stage))


def place_of(starts: Mapping[Any, int], unit: Unit, index: int) -> int:
    """Of a BN's scale or shift in the weight vector, if it has one."""
    return starts[unit.stage] + index if unit.stage in starts else -1
