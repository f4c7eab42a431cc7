"""K×K filters of any size and dilation, with the BN and the ReLU that may come before them."""

import triton.language as tl

from nas.engine.backends.triton.kernels.common import kernel, look_up, output_pixels, tile_and_span


@kernel
def filter_forward(
    inputs, values, weights, gains, offsets,
    tile_reads, tile_size, tile_dilation, tile_rectified, row_target, read_source, read_channel, read_taps,
    columns, height, width,
    STRIDE: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """A row is one filter's output, and has a read for each of its input channels."""
    tile, span, _ = tile_and_span(columns, SPAN)
    rows, column = tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    image, y, x, _, _ = output_pixels(column, height, width, STRIDE)
    y, x, real = y * STRIDE, x * STRIDE, column < columns
    centre = column if STRIDE == 1 else (image * height + y) * width + x
    size, dilation = tl.load(tile_size + tile), tl.load(tile_dilation + tile)
    padding, rectified = (size - 1) // 2 * dilation, tl.load(tile_rectified + tile) != 0

    total = tl.full((ROWS, SPAN), 0, weights.dtype.element_ty)
    for read in range(tl.load(tile_reads + tile), tl.load(tile_reads + tile + 1)):
        source, channel = tl.load(read_source + read * ROWS + rows), tl.load(read_channel + read * ROWS + rows)
        gain, offset = look_up(gains, channel, 1)[:, None], look_up(offsets, channel, 0)[:, None]
        taps, used = weights + tl.load(read_taps + read * ROWS + rows), source >= 0
        for i in range(size):
            down = i * dilation - padding
            line_inside = real & (y + down >= 0) & (y + down < height)
            for j in range(size):
                right = j * dilation - padding
                inside = used[:, None] & (line_inside & (x + right >= 0) & (x + right < width))[None, :]
                shifted = inputs + source + (down * width + right)
                value = gain * tl.load(shifted[:, None] + centre[None, :], mask=inside).to(total.dtype) + offset
                weight = tl.load(taps + (i * size + j), mask=used, other=0)
                total += weight[:, None] * tl.where(inside & ~(rectified & (value < 0)), value, 0)  # NaN passes
    target = tl.load(row_target + tile * ROWS + rows)
    tl.store(values + target[:, None] + column[None, :], total, mask=(target >= 0)[:, None] & real[None, :])


@kernel
def filter_backward(
    inputs, input_gradients, gradients, weights, gains, offsets, span_sums,
    tile_reads, tile_size, tile_dilation, tile_rectified, tile_phase, row_source, row_channel, row_target,
    read_output, read_taps, read_sums,
    columns, height, width, sums_per_span, learning,
    STRIDE: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """A row is one input channel, and has a read for each filter that it feeds.

    At stride 2 a tile takes one phase of the input's pixels, which only some taps reach. Each load of the
    output's gradient serves both the input's gradient and the tap's.
    """
    tile, span, _ = tile_and_span(columns, SPAN)
    rows, column = tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    image, y, x, out_height, out_width = output_pixels(column, height, width, STRIDE)
    size, dilation, phase = tl.load(tile_size + tile), tl.load(tile_dilation + tile), tl.load(tile_phase + tile)
    padding, rectified = (size - 1) // 2 * dilation, tl.load(tile_rectified + tile) != 0
    in_y, in_x = y * STRIDE + phase // STRIDE, x * STRIDE + phase % STRIDE
    real = (column < columns) & (in_y < height) & (in_x < width)
    pixel = column if STRIDE == 1 else (image * height + in_y) * width + in_x

    source, channel = tl.load(row_source + tile * ROWS + rows), tl.load(row_channel + tile * ROWS + rows)
    owned = (source >= 0)[:, None] & real[None, :]
    total = tl.full((ROWS, SPAN), 0, weights.dtype.element_ty)
    value = tl.load(inputs + source[:, None] + pixel[None, :], mask=owned).to(total.dtype)
    value = look_up(gains, channel, 1)[:, None] * value + look_up(offsets, channel, 0)[:, None]
    active = tl.where(owned & ~(rectified & (value < 0)), value, 0)

    for read in range(tl.load(tile_reads + tile), tl.load(tile_reads + tile + 1)):
        output, sums = tl.load(read_output + read * ROWS + rows), tl.load(read_sums + read * ROWS + rows)
        taps, used = weights + tl.load(read_taps + read * ROWS + rows), output >= 0
        tap_sums = span_sums + span.to(tl.int64) * sums_per_span + sums
        for i in range(size):
            up = phase // STRIDE + padding - i * dilation
            line_inside = real & (y + up // STRIDE >= 0) & (y + up // STRIDE < out_height)
            for j in range(size):
                left = phase % STRIDE + padding - j * dilation
                if (up % STRIDE == 0) & (left % STRIDE == 0):
                    out_x = x + left // STRIDE
                    inside = used[:, None] & (line_inside & (out_x >= 0) & (out_x < out_width))[None, :]
                    shifted = gradients + output + (up // STRIDE * out_width + left // STRIDE)
                    gradient = tl.load(shifted[:, None] + column[None, :], mask=inside, other=0).to(total.dtype)
                    total += tl.load(taps + (i * size + j), mask=used, other=0)[:, None] * gradient
                    if learning:
                        tl.store(tap_sums + (i * size + j), tl.sum(active * gradient, axis=1), mask=sums >= 0)
    target = tl.load(row_target + tile * ROWS + rows)
    total = tl.where(rectified & (active == 0), 0, total)
    tl.store(input_gradients + target[:, None] + pixel[None, :], total, mask=owned)
