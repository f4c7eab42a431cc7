"""What both passes need to know of the pointwise products' tiles."""

from collections.abc import Callable, Sequence

import numpy as np

from nas.engine.backends.triton.placement import Block, Rows, Unit
from nas.engine.backends.triton.tables import ELSEWHERE, Fields, joined

WARPS = 4
DEPTH = 32  # the most channels that a wide product's loop takes at a time


def packed_rows(block: Block, of_results: Callable[[Unit], Fields]) -> Fields:
    """Row i of a packed block's tile names both its i-th filtered row and its i-th result."""
    results = [(unit.result.channels, {"result": unit.result.starts} | of_results(unit)) for unit in block.units]
    return {"filtered": np.concatenate([unit.middle.starts for unit in block.units])} | joined(results[0][1], results)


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
            "source_channel": -1 if unit.is_filtered else unit.source_channels[first_input],
            "rectified": unit.stage.rectified and not unit.is_filtered,
            "matrix": block.start + first_output * pitch + first_input,
            "matrix_pitch": pitch,
        }
