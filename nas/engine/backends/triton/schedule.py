"""What the forward and the backward pass share: a list of steps, their tables, and the room for their sums."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nas.engine.backends.triton.forms import Form, form_of, phases_of
from nas.engine.backends.triton.kernels.mixing import mix_rows
from nas.engine.backends.triton.launching import Buffers, Launch, Step
from nas.engine.backends.triton.placement import Placement, Rows, Unit, aligned, grouped, numbered
from nas.engine.backends.triton.tables import Band, Fields, Table, tiled, upload
from nas.ops.plan import Sink


class Parts(NamedTuple):
    """Where the sums over the batch lie that a launch leaves for a unit."""

    starts: np.ndarray  # of each channel's
    per_channel: int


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
        return Parts(self.reserve(channels * count * size) + np.arange(channels) * count * size, count)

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

    def mix(self, buffers: tuple[str, str], sums: Sequence[tuple[Rows, Any, Sequence[Fields]]]) -> None:
        """Rows of the first buffer, each with `mix_rows`'s `row_through`, and reads that may be in the second."""
        for alike in grouped(sums, lambda own: own[0].columns):
            bands = [Band(own.channels, {"target": own.starts, "through": bn}, reads) for own, bn, reads in alike]
            table = tiled(bands, self.tiles, ("source", "gain", "offset", "weight", "keep"))
            touched = sum(map(table.distinct, ("row_target", "read_source", "row_through")))
            aliases = {"rows_of": buffers[0], "elsewhere": buffers[1]}
            self.launch_by_span(mix_rows, table, alike[0][0].columns, touched, aliases)

    def affine(self, unit: Unit) -> Fields:
        """The places of its BN's scales and shifts in the weight vector."""
        starts = {"scale": self.vector.scales, "shift": self.vector.shifts}
        return {name: numbered(own.get(unit.stage, -1), unit.result.channels) for name, own in starts.items()}

    def factors(self, sink: Sink) -> Fields:
        return {"weight": sink.weight, "keep": sink.keep if self.dropping else -1}


class Windows:
    """Launches of filters or pools. Their units read one buffer, of one size, at one stride and step."""

    def __init__(self, schedule: Schedule, units: Sequence[Unit]) -> None:
        self.schedule, self.units, self.source = schedule, units, units[0].source
        self.lanes = schedule.tiles.fitted(schedule.tiles.lanes, max(map(_strips, units)))
        self.bands: list[tuple[Form, Band]] = []

    @classmethod
    def of(cls, schedule: Schedule, units: Iterable[Unit]) -> list["Windows"]:
        alike = grouped(
            units, lambda unit: (unit.source.buffer, unit.source.columns, unit.stage.stride, form_of(unit.stage).step)
        )
        return [cls(schedule, own) for own in alike]

    def parts(self, unit: Unit) -> int:
        return -(-_strips(unit) // self.lanes)

    def add(self, unit: Unit, fields: Fields, read: Fields | None = None, learning: bool = False) -> None:
        """`fields` has each row's `target`. A filter's `read` has an entry for each channel of each of its filters."""
        stage, size, shared = unit.stage, len(fields["target"]), {"parts": self.parts(unit)}
        if read:
            shared |= {"dilation": stage.dilation, "phases": phases_of(stage), "rectified": stage.rectified}
        many = read is not None and bool((np.bincount(read["row"], minlength=size) != 1).any())
        self.bands.append((form_of(stage, many, learning), Band(size, fields, [read] if read else [], shared)))

    def launch(self, kernel: Any, like_source: Sequence[str], like_result: Sequence[str], **aliases: str) -> None:
        """The two lists name the arrays whose rows it touches, by those rows' size."""
        read_fields = [name.removeprefix("read_") for name in kernel.arg_names if name.startswith("read_")]
        source, result, stride = self.source, self.units[0].result, self.units[0].stage.stride
        shape = {"height": source.height, "width": source.width, "stride": stride}
        for alike in grouped(self.bands, lambda own: own[0].family):
            forms, parts = alike[0][0].family, max(band.shared["parts"] for _, band in alike)
            bands = [band._replace(shared=band.shared | {"form": forms.index(form)}) for form, band in alike]
            table = tiled(bands, self.schedule.tiles, read_fields)
            elements = sum(map(table.distinct, like_source)) * source.columns
            elements += sum(map(table.distinct, like_result)) * result.columns
            self.schedule.launch(kernel, table, parts, elements, aliases, FORMS=forms, LANES=self.lanes, **shape)


def _strips(unit: Unit) -> int:
    return unit.result.images * form_of(unit.stage).strips(unit.result.width, phases_of(unit.stage))
