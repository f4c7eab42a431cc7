"""A cell's backward pass, from its last level to its first.

Many branches read one state, and no two programs may write one row. So each branch leaves its own share of
the state's gradient in spare rows, and one launch adds the shares up. The output's gradient is read where it lies.
"""

from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.calls import call_backward
from nas.engine.backends.triton.forms import form_of
from nas.engine.backends.triton.kernels.filter_gradients import filter_backward
from nas.engine.backends.triton.kernels.norms import norm_backward, sink_sums
from nas.engine.backends.triton.kernels.pools import pool_backward
from nas.engine.backends.triton.kernels.products import product_backward
from nas.engine.backends.triton.kernels.wide_products import wide_backward
from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Block, Layer, Level, Placement, Product, Rows, Unit, grouped
from nas.engine.backends.triton.products import DEPTH, WARPS, WideInputs, packed_rows
from nas.engine.backends.triton.schedule import Parts, Schedule, Windows
from nas.engine.backends.triton.tables import ELSEWHERE, Band, Fields, joined, table_of, tiled
from nas.engine.backends.triton.totals import MixTerms, WeightSums
from nas.engine.backends.triton.wanted import Wanted
from nas.ops.structure import Kind

_GRADIENTS = "gradients", "output_gradient"
_NORM_SUMS = 2  # a part's Σg and Σg·(y − mean)


def gradient_buffer(buffer: str) -> str:
    return "gradients" if buffer == "values" else f"{buffer}_gradient"


class Backward(Schedule):
    def __init__(
        self, placement: Placement, device: torch.device, dropping: bool, wanted: Wanted, mix_size: int
    ) -> None:
        super().__init__(placement, device, dropping)
        self.wanted, self.weight_sums, self.mix_terms = wanted, WeightSums(self), MixTerms()
        self.size = self.spare = placement.size
        self.norm_sums: dict[Unit | None, list[Parts]] = {}  # for each of a unit's sinks
        for level in reversed(placement.levels):
            self._level(level)
        self.weight_sums.add_up()
        self.close(mix_index=self.mix_terms.index(mix_size))

    def __call__(self, saved: Buffers, output_gradient: Tensor) -> Buffers:
        """Among the buffers that it returns are `weight_gradient` and `mix_gradient`, if they are wanted."""
        values, weights, placement, wanted = saved["values"], saved["weights"], self.placement, self.wanted
        buffers = saved | {"gradients": values.new_empty(self.size), "sums": weights.new_empty(self.sums_size)}
        buffers["output_gradient"] = placement.output.holding(output_gradient, values.dtype)
        buffers |= {name: weights.new_empty(placement.channels) for name in ("slopes", "intercepts")}
        buffers["weight_gradient"] = (torch.zeros_like if wanted.weights else torch.empty_like)(weights)
        buffers["mix_terms"] = (weights.new_zeros if wanted.mix else weights.new_empty)(self.mix_terms.size)
        for rows in map(placement.states.__getitem__, filter(wanted.state, placement.read_in_place)):
            buffers[gradient_buffer(rows.buffer)] = values.new_empty(rows.end)
        self.run(buffers)
        if wanted.mix:
            terms = buffers["mix_terms"].index_select(0, self.constants["mix_index"])
            buffers["mix_gradient"] = terms.view(len(saved["mix"]), -1).sum(1)
        return buffers

    def _level(self, level: Level) -> None:
        self.spare, placement = self.placement.size, self.placement
        self.shares: dict[int, list[Fields]] = defaultdict(list)  # for each state
        for layer in reversed(level.layers):
            self._layer(layer)
        sums = []
        for state in filter(self.wanted.state, level.states):
            if not placement.is_final(state) and not placement.has_one_reader(state):
                rows, is_output = placement.states[state], state in placement.plan.concat
                sums.append((rows, -1, [{"source": ELSEWHERE + rows.starts}] * is_output + self.shares[state]))
        self.mix(_GRADIENTS, sums)

    def _layer(self, layer: Layer) -> None:
        def is_summed(unit: Unit) -> bool:
            is_mixed = self.wanted.mix and any(sink.weight >= 0 for sink in unit.sinks)
            return is_mixed or (unit.first_channel >= 0 and self.wanted.state(unit.state))

        def wanted_blocks(kind: Product) -> list[Block]:
            return [block for block in layer.products(kind) if any(unit in units for unit in block.units)]

        if summed := list(filter(is_summed, layer.units)):
            self._sink_sums([unit for unit in summed if unit not in self.norm_sums], layer.columns)
            self._norms(summed, layer.columns)
        units = [unit for unit in layer.units if self.wanted.state(unit.state)]
        # Our own products gather their result's gradient themselves.
        gathered = [unit for unit in units if unit.is_pool or unit.is_called or unit.is_only_filtered]
        self._result_gradients(gathered + [block.units[0] for block in wanted_blocks(Product.CUBLAS)])

        for block in wanted_blocks(Product.CUBLAS):
            places = block.places[: block.units[0].result.channels]
            self.steps.append(partial(_multiply, block, self._weight_sums(places, 1)))
            self.sums_of_next_launch = 0  # cuBLAS writes those
        if packed := wanted_blocks(Product.PACKED):
            self._packed_products(packed, layer.columns)
        for wide in grouped(wanted_blocks(Product.WIDE), lambda block: block.side):
            self._wide_products(wide, layer.columns)
        for windows in Windows.of(self, (unit for unit in units if unit.is_filtered)):
            self._filters(windows)
        for windows in Windows.of(self, (unit for unit in units if unit.is_pool)):
            self._pools(windows)
        calls = []
        for unit in units:
            if unit.is_called:
                calls.append(partial(call_backward, unit, self._target(unit)))
            elif unit.stage.kind == Kind.IDENTITY:
                self._share(unit, self._from_sinks(unit))
        self.steps += reversed(calls)  # one may have read what an earlier one kept

    def _from_sinks(self, unit: Unit) -> list[Fields]:
        """The reads that make up the gradient of a unit's results, after its BN."""
        if not unit.sinks:
            return [{"source": unit.result.starts, "weight": -1, "keep": -1}]
        states, is_final = self.placement.states, self.placement.is_final
        return [
            {"source": states[sink.target].starts[unit.channels_in(sink)] + ELSEWHERE * is_final(sink.target)}
            | self.factors(sink)
            for sink in unit.sinks
        ]

    def _share(self, unit: Unit, reads: list[Fields]) -> None:
        rows = unit.branch.source_channel + np.arange(unit.source.channels)
        self.shares[unit.state] += [read | {"row": rows} for read in reads]

    def _target(self, unit: Unit) -> Rows:
        """Where a unit puts its source's gradient: in that one's own rows, if it is their only reader."""
        if unit.before or self.placement.has_one_reader(unit.state):
            return unit.source
        share = unit.source._replace(start=self.spare)
        self.spare, self.size = share.end, max(self.size, share.end)
        self._share(unit, [{"source": share.starts}])
        return share

    def _weight_sums(self, places: np.ndarray, parts: int) -> int:
        return self.weight_sums.reserve(places, parts) if self.wanted.weights else -1

    def _sink_sums(self, units: list[Unit], columns: int) -> None:
        bands = []
        for unit in units:
            channels, sinks = unit.result.channels, self._from_sinks(unit)
            self.norm_sums[unit] = [self.reserve_parts(channels, self.spans(columns), _NORM_SUMS) for _ in sinks]
            for sink, parts in zip(sinks, self.norm_sums[unit], strict=True):
                fields = {"result": unit.result.starts, "channel": unit.channels, "sums": parts.starts}
                bands.append(Band(channels, fields | {"sink": sink["source"], "keep": sink["keep"]}))
        if bands:
            table = tiled(bands, self.tiles)
            self.launch_by_span(sink_sums, table, columns, table.distinct("row_result") + table.distinct("row_sink"))

    def _norms(self, units: list[Unit], columns: int) -> None:
        bands = []
        for unit in units:
            channels, weights = unit.result.channels, [sink["weight"] for sink in self._from_sinks(unit)]
            reads = [
                {"sums": parts.starts, "weight": weight, "term": self.mix_terms.reserve(weight, channels)}
                for weight, parts in zip(weights, self.norm_sums[unit], strict=True)
            ]
            shared = {"parts": self.norm_sums[unit][0].per_channel}
            bands.append(Band(channels, {"channel": unit.channels} | self.affine(unit), reads, shared))
        table = tiled(bands, self.tiles, ("sums", "weight", "term"))
        read = _NORM_SUMS * sum(band.size * len(band.reads) * band.shared["parts"] for band in bands)
        self.launch(norm_backward, table, sums_read=read, columns=columns, STEP=self.tiles.parts)

    def _result_gradients(self, units: list[Unit]) -> None:
        reads = {unit: [read | {"gain": unit.channels} for read in self._from_sinks(unit)] for unit in units}
        self.mix(_GRADIENTS, [(unit.result, unit.channels, own) for unit, own in reads.items()])

    def _outlet(self, unit: Unit) -> Fields:
        """A product's result has one sink."""
        (sink,) = self._from_sinks(unit)
        fields = {"result": unit.result.starts, "channel": unit.channels, "sink": sink["source"]}
        fields |= {"weight": sink["weight"], "keep": sink["keep"]}
        return fields if self.wanted.state(unit.state) else dict.fromkeys(fields, -1)  # it only shares a block

    def _packed_products(self, blocks: list[Block], columns: int) -> None:
        side, rows = blocks[0].side, [packed_rows(block, self._outlet) for block in blocks]
        tiles = [
            {"matrix": block.start, "sums": self._weight_sums(block.places, self.spans(columns))}
            | {"dropping": (fields["keep"] >= 0).any()}
            for block, fields in zip(blocks, rows, strict=True)
        ]
        table = table_of(tiles, side, rows)
        touched = table.distinct("row_sink") + table.distinct("row_result")
        touched += table.distinct("row_filtered") * (1 + self.wanted.weights)
        step = self.tiles.step_for(side, columns) // 2  # it holds twice as many tiles as going forward
        self.launch_by_span(product_backward, table, columns, touched, warps=WARPS, STEP=step)

    def _wide_products(self, blocks: list[Block], columns: int) -> None:
        height, side, inputs = max(self.tiles.blocks), blocks[0].side, WideInputs(blocks)
        span, step = self.tiles.span_for(columns), self.tiles.step_for(height, columns)
        learning, giving, read, written = [], [], set(), 0
        for block in blocks:
            (unit,), pitch = block.units, block.places.shape[1]
            outputs, target = unit.result.channels, unit.middle if unit.is_filtered else self._target(unit)
            start = self._weight_sums(block.places[:outputs], self.spans(columns))
            sink_step = unit.sinks[0].channel_step if unit.sinks else 1
            outlet = joined(self._outlet(unit), [(outputs, self._outlet(unit))])
            for out, first in product(range(0, outputs, side), range(0, unit.middle.channels, height)):
                tile = inputs.fields(block, out, first) | {name: values[out] for name, values in outlet.items()}
                tile |= {"outputs": outputs - out, "sink_step": sink_step, "sums_pitch": outputs * pitch}
                if start >= 0:
                    learning.append(tile | {"column": 0, "sums": start + out * pitch + first})
                if out == 0:
                    tile |= {"sums": -1, "target": inputs.offset(target, first)}
                    giving += [tile | {"column": at} for at in range(0, span, step)]
            read |= {("values", unit.result.start, outputs), ("sink", outlet["sink"][0], outputs)}
            if start >= 0 or (unit.stage.rectified and not unit.is_filtered):
                read.add((unit.middle.buffer, unit.middle.start, unit.middle.channels))
            written += target.channels
        table = table_of(learning + giving, height)  # the long programs first
        gradients = {"input_gradients": inputs.buffers[0], "other_input_gradients": inputs.buffers[-1]}
        aliases = inputs.aliases | {name: gradient_buffer(buffer) for name, buffer in gradients.items()}
        numbers = {"OUTPUTS": side, "DEPTH": min(DEPTH, side), "STEP": step}
        rows = written + sum(count for _, _, count in read)
        self.launch_by_span(wide_backward, table, columns, rows, aliases, warps=WARPS, **numbers)

    def _filters(self, windows: Windows) -> None:
        for unit in windows.units:
            stage, target, parts = unit.stage, self._target(unit), windows.parts(unit)
            taps, size = self.vector.taps_of(stage), len(stage.gather) * stage.kernel**2
            sums = -1 if stage.spatial is None else self._weight_sums(taps[0] + np.arange(size), parts)
            read: Fields = {"row": np.array(stage.gather), "output": unit.middle.starts.repeat(stage.fan_in)}
            read |= {"taps": taps, "sums": sums + taps - taps[0] if sums >= 0 else -1}
            fields: Fields = {"source": unit.source.starts, "channel": unit.source_channels, "target": target.starts}
            fields |= {"sums_pitch": size, "sums": -1}
            if unit.before and form_of(stage, learning=sums >= 0).summing:
                self.norm_sums[unit.before] = [self.reserve_parts(stage.in_channels, parts, _NORM_SUMS)]
                fields["sums"] = self.norm_sums[unit.before][0].starts
            windows.add(unit, fields, read, learning=sums >= 0)
        buffers = {"inputs": windows.source.buffer, "input_gradients": gradient_buffer(windows.source.buffer)}
        windows.launch(filter_backward, ["row_source", "row_target"], ["read_output"], **buffers)

    def _pools(self, windows: Windows) -> None:
        for unit in windows.units:
            windows.add(unit, {"output": unit.result.starts, "notes": unit.notes, "target": self._target(unit).starts})
        windows.launch(pool_backward, ["row_target"], ["row_output", "row_notes"])


def _multiply(block: Block, sums: int, buffers: Buffers) -> None:
    (unit,), gradients = block.units, buffers["gradients"]
    upstream = unit.result.as_matrix(gradients)
    torch.mm(block.as_matrix(buffers["matrices"]).T, upstream, out=unit.middle.as_matrix(gradients))
    if sums >= 0:
        filtered, learnt = (
            unit.middle.as_matrix(buffers["values"]).T,
            block._replace(start=sums).as_matrix(buffers["sums"]),
        )
        if upstream.is_cuda and upstream.dtype != learnt.dtype:
            torch.mm(upstream, filtered, out_dtype=learnt.dtype, out=learnt)
        else:
            torch.mm(upstream.to(learnt.dtype), filtered.to(learnt.dtype), out=learnt)
