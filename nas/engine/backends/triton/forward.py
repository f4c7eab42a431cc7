"""A cell's forward pass: layer by layer, filters, products and statistics; then the states that are complete."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.calls import call_forward
from nas.engine.backends.triton.kernels.filters import filter_forward
from nas.engine.backends.triton.kernels.norms import norm_forward, span_moments
from nas.engine.backends.triton.kernels.pools import pool_forward
from nas.engine.backends.triton.kernels.products import product_forward
from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Block, Layer, Placement, Rows, Unit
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
from nas.engine.backends.triton.statistics import Statistics
from nas.engine.backends.triton.tables import Fields, Row, table_of, tiled
from nas.engine.backends.triton.vector import ZERO


class Forward(Schedule):
    def __init__(self, placement: Placement, device: torch.device, dropping: bool, training: bool) -> None:
        super().__init__(placement, device, dropping)
        self.statistics = Statistics(placement, training)
        places = np.full(placement.matrices_size, ZERO)
        for block in (block for layer in placement.layers for block in layer.blocks):
            places[block.start : block.start + block.places.size] = block.places.flatten()
        self.matrix_places = self.tensor(places)
        self.most_spans = max(self.tiles.spans(layer.columns) for layer in placement.layers)
        for level, following in zip(placement.levels, placement.levels[1:], strict=False):
            for layer in level.layers:
                self._layer(layer)
            self._states(following.states)

    def __call__(self, inputs: Sequence[Tensor], given: Buffers) -> Buffers:
        """From the inputs, `weights`, `mix` and `keep`, to all that the backward pass needs."""
        like, weights = inputs[-1], given["weights"]
        buffers = given | self.statistics.buffers(weights)
        buffers["values"] = like.new_empty(self.placement.size)
        for index, x in enumerate(inputs):
            rows = self.placement.states[index]
            if index in self.placement.read_in_place:
                buffers[rows.buffer] = _in_rows(x, rows, like.dtype)
            else:
                rows.as_images(buffers["values"]).copy_(x)
        buffers["matrices"] = weights.index_select(0, self.matrix_places).to(like.dtype)
        size = self.placement.channels * self.most_spans
        scratch = {name: weights.new_empty(size) for name in ("span_means", "span_squares")}
        unused = dict.fromkeys(("slopes", "intercepts"), weights)
        self.run(buffers := buffers | scratch | unused)
        self.statistics.update_running(buffers)
        return {name: tensor for name, tensor in buffers.items() if name not in scratch | unused}

    def _layer(self, layer: Layer) -> None:
        self.steps += [partial(call_forward, unit) for unit in layer.units if unit.is_called]
        for units in by_input(layer.pools):
            self._pools(units)
        for units in by_input(layer.convolutions):
            self._filters(units)
        if narrow := [block for block in layer.blocks if not block.is_wide]:
            self._narrow_products(narrow, layer.columns)
        wide = [block for block in layer.blocks if block.is_wide]
        self.steps += [partial(_multiply, block) for block in wide]
        # A narrow product takes its result's moments itself.
        if self.statistics.of_batch and (unmeasured := [block.units[0] for block in wide] + layer.only_filtered):
            self._moments(unmeasured, layer.columns)
        if self.statistics.of_batch and (normalised := [unit for unit in layer.units if unit.first_channel >= 0]):
            self._norms(normalised, layer.columns)

    def _pools(self, units: list[Unit]) -> None:
        rows = []
        for unit in units:
            for index in range(unit.result.channels):
                fields = {"source": unit.source.row(index), "target": unit.result.row(index)}
                fields |= {"notes": unit.middle.row(index), "channel": unit.channel(index)}
                rows.append(Row(fields, (), pool_shape(unit)))
        table, source, columns = tiled(rows, self.tiles), units[0].source, units[0].result.columns
        elements = table.distinct("row_source") * source.columns + 2 * len(rows) * columns
        self.launch(pool_forward, table, columns, elements, stride=units[0].stage.stride, **sides(source))

    def _filters(self, units: list[Unit]) -> None:
        rows = []
        for unit in units:
            stage = unit.stage
            reads = [
                {
                    "source": unit.source.row(channel),
                    "channel": unit.source_channel(channel),
                    "taps": self.vector.taps_of(stage, entry),
                }
                for entry, channel in enumerate(stage.gather)
            ]
            for index in range(stage.filters):
                own = reads[index * stage.fan_in : (index + 1) * stage.fan_in]
                rows.append(Row({"target": unit.middle.row(index)}, own, filter_shape(unit)))
        table = tiled(rows, self.tiles, ("source", "channel", "taps"))
        source, columns = units[0].source, units[0].result.columns
        elements = table.distinct("read_source") * source.columns + len(rows) * columns
        aliases = {"inputs": source.buffer}
        self.launch(filter_forward, table, columns, elements, aliases, STRIDE=units[0].stage.stride, **sides(source))

    def _narrow_products(self, blocks: list[Block], columns: int) -> None:
        table = table_of([block_rows(block, lambda unit, index: {}) for block in blocks], len(blocks[0].places))
        elements = table.distinct("row_filtered", "row_result") * columns
        self.launch(product_forward, table, columns, elements, STEP=self.product_step(table.rows, columns))

    def _moments(self, units: list[Unit], columns: int) -> None:
        rows = [
            Row({"result": unit.result.row(index), "channel": unit.channel(index)})
            for unit in units
            for index in range(unit.result.channels)
        ]
        self.launch(span_moments, tiled(rows, self.tiles), columns, len(rows) * columns)

    def _norms(self, units: list[Unit], columns: int) -> None:
        rows = [
            Row(
                {
                    "channel": unit.channel(index),
                    "scale": place_of(self.vector.scales, unit, index),
                    "shift": place_of(self.vector.shifts, unit, index),
                }
            )
            for unit in units
            for index in range(unit.result.channels)
        ]
        self.launch(norm_forward, tiled(rows, self.tiles), columns, by_span=False, STEP=SPANS_AT_ONCE)

    def _states(self, states: list[int]) -> None:
        placed = [self.placement.states[state] for state in states]
        reads: dict[int, list[Fields]] = {rows.row(index): [] for rows in placed for index in range(rows.channels)}
        for unit in self.placement.units:
            for sink in (sink for sink in unit.sinks if sink.target in states):
                for index in range(unit.result.channels):
                    read = {
                        "source": unit.result.row(index),
                        "gain": unit.channel(index),
                        "offset": unit.channel(index),
                    }
                    reads[self.placement.sink_row(sink, index)].append(read | self.factors(sink))
        self.mix("values", reads, placed[0].columns, through={})


def _multiply(block: Block, buffers: Buffers) -> None:
    (unit,), values = block.units, buffers["values"]
    matrix = block.as_matrix(buffers["matrices"])
    torch.mm(matrix, unit.middle.as_matrix(values), out=unit.result.as_matrix(values))


def _in_rows(x: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
    """Another cell's output is in rows already."""
    if x.stride() == rows.strides and x.dtype == dtype and x.storage_offset() == 0:
        return x
    return rows.as_images(x.new_empty(rows.end, dtype=dtype)).copy_(x)
