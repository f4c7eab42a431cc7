"""A cell's forward pass: layer by layer, filters, products and statistics; then the states that are complete."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.calls import call_forward
from nas.engine.backends.triton.kernels.filters import filter_forward
from nas.engine.backends.triton.kernels.norms import norm_forward, span_moments
from nas.engine.backends.triton.kernels.pools import pool_forward
from nas.engine.backends.triton.kernels.products import product_forward
from nas.engine.backends.triton.kernels.wide_products import wide_forward
from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Block, Layer, Placement, Product, Unit, grouped
from nas.engine.backends.triton.products import DEPTH, WARPS, WideInputs, packed_rows
from nas.engine.backends.triton.schedule import Parts, Schedule, Windows
from nas.engine.backends.triton.statistics import Statistics
from nas.engine.backends.triton.tables import Band, Fields, table_of, tiled
from nas.engine.backends.triton.vector import ZERO

_MOMENTS = 3  # a part's count, mean and squares


class Forward(Schedule):
    def __init__(self, placement: Placement, device: torch.device, dropping: bool, training: bool) -> None:
        super().__init__(placement, device, dropping)
        self.statistics = Statistics(placement, training)
        self.moments: dict[Unit, Parts] = {}
        for level, following in zip(placement.levels, placement.levels[1:], strict=False):
            for layer in level.layers:
                self._layer(layer)
            self._states(following.states)
        places = np.full(placement.matrices_size, ZERO, np.int32)
        for block in (block for layer in placement.layers for block in layer.blocks):
            places[block.start : block.start + block.places.size] = block.places.flatten()
        self.close(matrix_places=places, epsilons=self.statistics.epsilons)

    def __call__(self, inputs: Sequence[Tensor], given: Buffers) -> Buffers:
        """From the inputs, `weights`, `mix` and `keep`, to all that the backward pass needs."""
        like, weights = inputs[-1], given["weights"]
        buffers = given | self.statistics.buffers(self.constants["epsilons"])
        if self.dropping:
            buffers["keep"] = given["keep"].repeat(1, self.placement.keep_pitch // len(like))
        buffers["values"] = like.new_empty(self.placement.size)
        for index, x in enumerate(inputs):
            rows = self.placement.states[index]
            if index in self.placement.read_in_place:
                buffers[rows.buffer] = rows.holding(x, like.dtype)
            else:
                rows.as_images(buffers["values"]).copy_(x)
        buffers["matrices"] = weights.index_select(0, self.constants["matrix_places"]).to(like.dtype)
        unused = dict.fromkeys(("slopes", "intercepts"), weights)
        self.run(buffers | unused | {"sums": weights.new_empty(max(self.sums_size, 1))})
        self.statistics.update_running(buffers)
        return buffers

    def _layer(self, layer: Layer) -> None:
        self.steps += [partial(call_forward, unit) for unit in layer.units if unit.is_called]
        for windows in Windows.of(self, layer.pools):
            self._pools(windows)
        for windows in Windows.of(self, layer.filtered):
            self._filters(windows)
        if packed := layer.products(Product.PACKED):
            self._packed_products(packed, layer.columns)
        for wide in grouped(layer.products(Product.WIDE), lambda block: block.side):
            self._wide_products(wide, layer.columns)
        self.steps += [partial(_multiply, block) for block in layer.products(Product.CUBLAS)]
        if self.statistics.of_batch and (normalised := [unit for unit in layer.units if unit.first_channel >= 0]):
            if unmeasured := [unit for unit in normalised if unit not in self.moments]:
                self._moments(unmeasured, layer.columns)
            self._norms(normalised, layer.columns)

    def _moments_of(self, unit: Unit, parts: int) -> np.ndarray:
        """Where a launch is to leave each channel's, if they are needed."""
        if not self.statistics.of_batch or unit.first_channel < 0:
            return np.full(unit.result.channels, -1)
        self.moments[unit] = self.reserve_parts(unit.result.channels, parts, _MOMENTS)
        return self.moments[unit].starts

    def _pools(self, windows: Windows) -> None:
        for unit in windows.units:
            fields = {"source": unit.source.starts, "target": unit.result.starts, "notes": unit.notes}
            windows.add(unit, fields | {"moments": self._moments_of(unit, windows.parts(unit))})
        windows.launch(pool_forward, ["row_source"], ["row_target", "row_notes"])

    def _filters(self, windows: Windows) -> None:
        for unit in windows.units:
            stage, gather = unit.stage, list(unit.stage.gather)
            read = {"row": np.arange(len(gather)) // stage.fan_in, "taps": self.vector.taps_of(stage)}
            read |= {"source": unit.source.starts[gather], "channel": unit.source_channels[gather]}
            windows.add(unit, {"target": unit.middle.starts}, read)
        windows.launch(filter_forward, ["read_source"], ["row_target"], inputs=windows.source.buffer)

    def _packed_products(self, blocks: list[Block], columns: int) -> None:
        span = self.tiles.step_for(blocks[0].side, columns)
        parts = -(-columns // span)
        rows = [packed_rows(block, lambda unit: {"moments": self._moments_of(unit, parts)}) for block in blocks]
        table = table_of([{"matrix": block.start} for block in blocks], blocks[0].side, rows)
        elements = table.distinct("row_filtered", "row_result") * columns
        self.launch(product_forward, table, parts, elements, **self._product_numbers(columns, span))

    def _wide_products(self, blocks: list[Block], columns: int) -> None:
        side, inputs, tiles, rows = blocks[0].side, WideInputs(blocks), [], []
        span = self.tiles.step_for(side, columns)
        parts = -(-columns // span)
        for block in blocks:
            (unit,) = block.units
            results, moments = unit.result.starts, self._moments_of(unit, parts)
            for first in range(0, len(results), side):
                tiles.append(inputs.fields(block, first, 0))
                rows.append({"result": results[first : first + side], "moments": moments[first : first + side]})
        table = table_of(tiles, side, rows)
        touched = {own for block in blocks for own in (block.units[0].middle, block.units[0].result)}
        elements, numbers = columns * sum(own.channels for own in touched), self._product_numbers(columns, span)
        self.launch(wide_forward, table, parts, elements, inputs.aliases, DEPTH=min(DEPTH, side), **numbers)

    def _product_numbers(self, columns: int, span: int) -> dict[str, Any]:
        return {"warps": WARPS, "columns": columns, "SPAN": span, "measuring": int(self.statistics.of_batch)}

    def _moments(self, units: list[Unit], columns: int) -> None:
        parts = self.spans(columns)
        bands = [
            Band(unit.result.channels, {"result": unit.result.starts, "moments": self._moments_of(unit, parts)})
            for unit in units
        ]
        self.launch_by_span(span_moments, tiled(bands, self.tiles), columns, sum(band.size for band in bands))

    def _norms(self, units: list[Unit], columns: int) -> None:
        bands = []
        for unit in units:
            fields = {"moments": self.moments[unit].starts, "channel": unit.channels} | self.affine(unit)
            bands.append(Band(unit.result.channels, fields, shared={"parts": self.moments[unit].per_channel}))
        read = _MOMENTS * sum(band.size * band.shared["parts"] for band in bands)
        self.launch(norm_forward, tiled(bands, self.tiles), sums_read=read, columns=columns, STEP=self.tiles.parts)

    def _states(self, states: list[int]) -> None:
        reads: dict[int, list[Fields]] = {state: [] for state in states}
        for unit in self.placement.units:
            for sink in (sink for sink in unit.sinks if sink.target in states):
                read = {"row": unit.channels_in(sink), "source": unit.result.starts, **self.factors(sink)}
                reads[sink.target].append(read | dict.fromkeys(("gain", "offset"), unit.channels))
        self.mix(("values", "values"), [(self.placement.states[state], -1, own) for state, own in reads.items()])


def _multiply(block: Block, buffers: Buffers) -> None:
    (unit,), values = block.units, buffers["values"]
    matrix = block.as_matrix(buffers["matrices"])
    torch.mm(matrix, unit.middle.as_matrix(values), out=unit.result.as_matrix(values))
