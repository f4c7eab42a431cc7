"""What both passes need to know of the pointwise products' tiles."""

from collections.abc import Callable, Sequence

from nas.engine.backends.triton.placement import Block, Rows, Unit
from nas.engine.backends.triton.tables import ELSEWHERE, Fields, Row

WARPS = 4
DEPTH = 32  # the most channels that a wide product's loop takes at a time


def packed_rows(block: Block, of_result: Callable[[Unit, int], Fields], **shared: int) -> list[Row]:
    """Row i of a packed block's tile names both its i-th filtered row and its i-th result."""
    filtered = [unit.middle.row(index) for unit in block.units for index in range(unit.middle.channels)]
    results = [
        {"result": unit.result.row(index), **of_result(unit, index)}
        for unit in block.units
        for index in range(unit.result.channels)
    ]
    filtered += [-1] * (len(results) - len(filtered))
    results += [{}] * (len(filtered) - len(results))
    shared["matrix"] = block.start
    return [Row({"filtered": row, **result}, (), shared) for row, result in zip(filtered, results, strict=True)]


class WideInputs:
    """The rows that one launch multiplies. They lie in at most two buffers, as a cell has at most two inputs."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.buffers = list(dict.fromkeys(block.units[0].middle.buffer for block in blocks))
        assert len(self.buffers) <= 2
        self.aliases = {"inputs": self.buffers[0], "other_inputs": self.buffers[-1]}

    def offset(self, rows: Rows, channel: int) -> int:
        return rows.row(channel) + ELSEWHERE * self.buffers.index(rows.buffer)

    def fields(self, block: Block, first_output: int, first_input: int) -> Fields:
        """Of the tile whose corner is that entry of the matrix. Filters have activated their own inputs."""
        (unit,), pitch = block.units, block.places.shape[1]
        return {
            "source": self.offset(unit.middle, first_input),
            "inputs": unit.middle.channels - first_input,
            "source_channel": -1 if unit.is_filtered else unit.source_channel(first_input),
            "rectified": unit.stage.rectified and not unit.is_filtered,
            "matrix": block.start + first_output * pitch + first_input,
            "matrix_pitch": pitch,
        }
