"""A cell's backward pass, from its last level to its first.

Many branches read one state, and no two programs may write one row. So each branch leaves its own share of
the state's gradient in spare rows, and one launch adds the shares up.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from nas.engine.backends.triton.calls import call_backward
from nas.engine.backends.triton.kernels.filters import filter_backward
from nas.engine.backends.triton.kernels.norms import norm_backward, sink_sums
from nas.engine.backends.triton.kernels.pools import pool_backward
from nas.engine.backends.triton.kernels.products import product_backward
from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Block, Layer, Level, Placement, Rows, Unit
from nas.engine.backends.triton.schedule import (
    SPANS_AT_ONCE,
    Schedule,
    block_rows,
    by_input,
    filter_shape,
    place_of,
    pool_shape,
    sides,
)
from nas.engine.backends.triton.tables import Fields, Row, Table, table_of, tiled
from nas.engine.backends.triton.totals import Totals, span_sums, sums_per_span
from nas.ops.plan import Plan
from nas.ops.structure import Kind


class Wanted(NamedTuple):
    """Which gradients a pass must give. Work that leads to none of them is left out."""

    states: frozenset[int]
    weights: bool
    mix: bool

    @classmethod
    def of(cls, plan: Plan, inputs: Sequence[bool], weights: bool, mix: bool) -> "Wanted":
        states = set(range(len(plan.states))) if weights else {index for index, wanted in enumerate(inputs) if wanted}
        for index, state in enumerate(plan.states):
            sinks = [sink for branch in state.branches for sink in branch.sinks]
            states |= {sink.target for sink in sinks if index in states or (mix and sink.weight >= 0)}
        return cls(frozenset(states), weights, mix)

    def state(self, index: int) -> bool:
        return index in self.states


def gradient_buffer(rows: Rows) -> str:
    return "gradients" if rows.buffer == "values" else f"{rows.buffer}_gradient"


class Backward(Schedule):
    def __init__(
        self, placement: Placement, device: torch.device, dropping: bool, wanted: Wanted, mix_size: int
    ) -> None:
        super().__init__(placement, device, dropping)
        self.wanted, self.totals = wanted, Totals(placement)
        self.size = self.spare = placement.size
        self.most_sums = 0
        for level in reversed(placement.levels):
            self._level(level)
        self.totals.close(mix_size, device)

    def __call__(self, saved: Buffers, output_gradient: torch.Tensor) -> Buffers:
        values, weights = saved["values"], saved["weights"]
        buffers = saved | self.totals.buffers(weights, saved["matrices"]) | {"gradients": values.new_empty(self.size)}
        buffers |= {name: weights.new_empty(self.placement.channels) for name in ("slopes", "intercepts")}
        buffers |= {name: weights.new_empty(self.most_sums) for name in ("span_plain", "span_centred")}
        for rows in map(self.placement.states.__getitem__, filter(self.wanted.state, self.placement.read_in_place)):
            buffers[gradient_buffer(rows)] = values.new_empty(rows.end)
        self.placement.output.as_images(buffers["gradients"]).copy_(output_gradient)
        self.run(buffers)
        return buffers

    def _level(self, level: Level) -> None:
        self.spare = self.placement.size
        self.shares: dict[int, list[Fields]] = defaultdict(list)
        for layer in reversed(level.layers):
            self._layer(layer)
        reads = {}
        for state in sorted(self.wanted.states.intersection(level.states).difference(self.placement.read_in_place)):
            rows, is_output = self.placement.states[state], state in self.placement.plan.concat
            for row in map(rows.row, range(rows.channels)):
                if self.shares[row] or not is_output:
                    reads[row] = [{"source": row}] * is_output + self.shares[row]
        self.mix("gradients", reads, self.placement.states[level.states[0]].columns, through={})

    def _layer(self, layer: Layer) -> None:
        def is_summed(unit: Unit) -> bool:
            is_mixed = self.wanted.mix and any(sink.weight >= 0 for sink in unit.sinks)
            return is_mixed or (unit.first_channel >= 0 and self.wanted.state(unit.state))

        if summed := [unit for unit in layer.units if is_summed(unit)]:
            self._norms(summed, layer.columns)
        units = [unit for unit in layer.units if self.wanted.state(unit.state)]
        blocks = [block for block in layer.blocks if any(self.wanted.state(unit.state) for unit in block.units)]
        wide = [block for block in blocks if block.is_wide]
        # A narrow product gathers its result's gradient itself.
        gathered = [unit for unit in units if unit.is_pool or unit.is_called] + [block.units[0] for block in wide]
        gathered += [unit for unit in layer.only_filtered if unit in units]
        self._result_gradients(gathered, layer.columns)

        self.steps += [partial(_multiply, block, self.wanted.weights) for block in wide]
        self.totals.wide += wide
        if narrow := [block for block in blocks if not block.is_wide]:
            self._narrow_products(narrow, layer.columns)
        for alike in by_input(unit for unit in units if unit.stage.kind == Kind.CONVOLUTION):
            self._filters(alike)
        for alike in by_input(unit for unit in units if unit.is_pool):
            self._pools(alike)
        for unit in units:
            if unit.is_called:
                self.steps.append(partial(call_backward, unit, self._target(unit)))
            elif unit.stage.kind == Kind.IDENTITY:
                for index in range(unit.source.channels):
                    self.shares[unit.source.row(index)] += self._from_sinks(unit, index)

    def _from_sinks(self, unit: Unit, index: int) -> list[Fields]:
        """The reads that make up the gradient of one of a unit's channels, after its BN."""
        if not unit.sinks:
            return [{"source": unit.result.row(index), "weight": -1, "keep": -1}]
        return [{"source": self.placement.sink_row(sink, index), **self.factors(sink)} for sink in unit.sinks]

    def _target(self, unit: Unit) -> Rows:
        """Where a unit puts its source's gradient: in that one's own rows, if it is their only reader."""
        if unit.before or unit.state in self.placement.read_in_place:
            return unit.source
        share = unit.source._replace(start=self.spare)
        self.spare, self.size = share.end, max(self.size, share.end)
        for index in range(share.channels):
            self.shares[unit.source.row(index)].append({"source": share.row(index)})
        return share

    def _norms(self, units: list[Unit], columns: int) -> None:
        terms: list[Row] = []
        channels = []
        for unit in units:
            for index in range(unit.result.channels):
                channel, reads = unit.channel(index), []
                for sink in self._from_sinks(unit, index):
                    total = self.totals.for_mix(sink["weight"])
                    reads.append({"term": len(terms), "weight": sink["weight"], "total": total})
                    term = {"result": unit.result.row(index), "sink": sink["source"], "keep": sink["keep"]}
                    terms.append(Row({"term": len(terms), "channel": channel, **term}))
                scale, shift = (place_of(starts, unit, index) for starts in (self.vector.scales, self.vector.shifts))
                totals = {"scale_total": self.totals.for_weight(scale), "shift_total": self.totals.for_weight(shift)}
                channels.append(Row({"channel": channel, "shift": shift, **totals}, reads))
        self.most_sums = max(self.most_sums, len(terms) * self.tiles.spans(columns))
        table = tiled(terms, self.tiles)
        self.launch(sink_sums, table, columns, (table.distinct("row_result") + table.distinct("row_sink")) * columns)
        table = tiled(channels, self.tiles, ("term", "weight", "total"))
        self.launch(norm_backward, table, columns, by_span=False, STEP=SPANS_AT_ONCE)

    def _result_gradients(self, units: list[Unit], columns: int) -> None:
        reads, through = {}, {}
        for unit in units:
            for index in range(unit.result.channels):
                row, channel = unit.result.row(index), unit.channel(index)
                reads[row] = [read | {"gain": channel} for read in self._from_sinks(unit, index)]
                through[row] = channel
        self.mix("gradients", reads, columns, through)

    def _narrow_products(self, blocks: list[Block], columns: int) -> None:
        def of_result(unit: Unit, index: int) -> Fields:
            (sink,) = self._from_sinks(unit, index)
            if not self.wanted.state(unit.state):  # it only shares a block with one that is wanted
                return dict.fromkeys(("result", "channel", "sink", "weight", "keep"), -1)
            return {"sink": sink["source"], "weight": sink["weight"], "keep": sink["keep"]}

        tiles = [block_rows(block, of_result, sums=self._span_sums(block.places, columns)) for block in blocks]
        table = table_of(tiles, len(blocks[0].places))
        rows = table.distinct("row_sink") + table.distinct("row_result")
        rows += table.distinct("row_filtered") * (1 + self.wanted.weights)
        self._launch_learning(
            product_backward, table, columns, rows * columns, {}, STEP=self.product_step(table.rows, columns)
        )

    def _filters(self, units: list[Unit]) -> None:
        source, columns, stride = units[0].source, units[0].result.columns, units[0].stage.stride
        rows = []
        for unit in units:
            stage, target = unit.stage, self._target(unit)
            reads: list[list[Fields]] = [[] for _ in range(stage.in_channels)]
            for entry, channel in enumerate(stage.gather):
                taps = self.vector.taps_of(stage, entry)
                sums = -1 if stage.spatial is None else self._span_sums(taps + np.arange(stage.kernel**2), columns)
                reads[channel].append({"output": unit.middle.row(entry // stage.fan_in), "taps": taps, "sums": sums})
            for index, own in enumerate(reads):
                fields = {"source": unit.source.row(index), "channel": unit.source_channel(index)}
                fields["target"] = target.row(index)
                rows += [Row(fields, own, filter_shape(unit) | {"phase": phase}) for phase in range(stride**2)]
        table = tiled(rows, self.tiles, ("output", "taps", "sums"))
        elements = (table.distinct("row_source") + table.distinct("row_target")) * source.columns
        elements += table.distinct("read_output") * columns
        aliases = {"inputs": source.buffer, "input_gradients": gradient_buffer(source)}
        self._launch_learning(filter_backward, table, columns, elements, aliases, STRIDE=stride, **sides(source))

    def _pools(self, units: list[Unit]) -> None:
        source, columns, stride = units[0].source, units[0].result.columns, units[0].stage.stride
        rows = []
        for unit in units:
            target = self._target(unit)
            for index in range(unit.result.channels):
                fields = {
                    "output": unit.result.row(index),
                    "notes": unit.middle.row(index),
                    "target": target.row(index),
                }
                rows += [Row(fields, (), pool_shape(unit) | {"phase": phase}) for phase in range(stride**2)]
        table = tiled(rows, self.tiles)
        elements = table.distinct("row_target") * (source.columns + 2 * columns)
        self.launch(pool_backward, table, columns, elements, stride=stride, **sides(source))

    def _span_sums(self, places: np.ndarray, columns: int) -> int:
        return self.totals.for_span_sums(places, columns) if self.wanted.weights else -1

    def _launch_learning(
        self, kernel: object, table: Table, columns: int, elements: int, aliases: dict[str, str], **numbers: int
    ) -> None:
        """For the kernels that can also leave their weights' gradients, span by span."""
        learning = table.distinct("read_sums" if "read_sums" in table.arrays else "tile_sums") > 0
        if learning:
            aliases |= {"span_sums": span_sums(columns), "sums_per_span": sums_per_span(columns)}
        else:
            aliases["span_sums"], numbers["sums_per_span"] = "totals", 0
        self.launch(kernel, table, columns, elements, aliases, True, learning=int(learning), **numbers)


def _multiply(block: Block, learning: bool, buffers: Buffers) -> None:
    (unit,), gradients = block.units, buffers["gradients"]
    upstream = unit.result.as_matrix(gradients)
    torch.mm(block.as_matrix(buffers["matrices"]).T, upstream, out=unit.middle.as_matrix(gradients))
    if learning:
        filtered = unit.middle.as_matrix(buffers["values"])
        torch.mm(upstream, filtered.T, out=block.as_matrix(buffers["matrix_gradients"]))
