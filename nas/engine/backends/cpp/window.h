// Where a sliding window's taps lie, and the copies that put them there.
//
// A channel is first copied into padded planes, one for each (row, column) phase of the stride. Every tap is then a
// fixed offset into them, whatever the size, stride and dilation. Neighbouring rows and planes share their padding.
#pragma once
#include "planes.h"

constexpr int WINDOW_ROWS = 8, TALLEST_PATCH = 7;  // sums and weights that fit in the registers together

// A rectangle of taps that read one phase, `gap` pixels apart.
struct Patch {
  Index offset, rows, columns, gap;
  Index first_weight, weight_row_step, weight_column_step;
};

struct Tap { Index offset, number; };

// The taps that make one output plane, as rectangles for the filters and one by one for the maximum.
struct Footprint {
  std::vector<Patch> patches;
  std::vector<Tap> taps;  // in row-major order
};

struct Window {
  Index height, width, stride, phases, out_height, out_width, in_pixels, pixels, area;
  Index lanes;                 // of the vectors that cover a row
  Index pitch, plane, margin;  // the length of a padded row, the size of a plane, and the padding before the first
  Footprint forward;
  std::vector<Footprint> transposed;  // for each phase of the input, over the output's padded gradient

  Window(Index height, Index width, Index size, Index stride, Index dilation)
      : height(height), width(width), stride(stride), phases(stride * stride), out_height(divide_up(height, stride)),
        out_width(divide_up(width, stride)), in_pixels(height * width), pixels(out_height * out_width),
        area(size * size), lanes(out_width <= NARROW_LANES ? NARROW_LANES : LANES), transposed(phases) {
    const Index padding = (size - 1) / 2 * dilation, halo = divide_up(padding, stride);
    pitch = round_up(out_width + halo, lanes);
    plane = (out_height + halo) * pitch;
    margin = round_up(halo * pitch + halo, LINE);
    auto place = [&](Index tap) { return tap * dilation - padding + halo * stride; };
    auto phase = [&](Index y, Index x) { return place(y) % stride * stride + place(x) % stride; };
    auto shift = [&](Index y, Index x) { return (place(y) / stride - halo) * pitch + place(x) / stride - halo; };
    for (Index tap = 0; tap < area; ++tap) {
      const Index y = tap / size, x = tap % size;
      forward.taps.push_back({phase(y, x) * plane + shift(y, x), tap});
      transposed[phase(y, x)].taps.push_back({-shift(y, x), tap});
    }

    const Index skip = dilation % stride ? stride : 1;  // to the next tap that has the same phase
    const Index gap = skip * dilation / stride, tallest = gap <= 2 ? TALLEST_PATCH : 1;
    for (Index x = 0; x < std::min(skip, size); ++x)
      for (Index top = 0; top < skip; ++top)
        for (Index y = top; y < size; y += skip * tallest) {
          const Index rows = std::min(divide_up(size - y, skip), tallest), columns = divide_up(size - x, skip);
          const Index last_y = y + (rows - 1) * skip, last_x = x + (columns - 1) * skip;
          forward.patches.push_back(
              {phase(y, x) * plane + shift(y, x), rows, columns, gap, y * size + x, skip * size, skip});
          transposed[phase(y, x)].patches.push_back(
              {-shift(last_y, last_x), rows, columns, gap, last_y * size + last_x, -skip * size, -skip});
        }
  }

  // Calls `body` with `lanes` as a constant.
  template <class Body> INLINE void with_lanes(Body body) const {
    if (NARROW_LANES == LANES || lanes == LANES) body(Constant<LANES>{});
    else body(Constant<NARROW_LANES>{});
  }

  // Copies `transform` of an output-sized plane into a padded one, whose padding already holds `fill`.
  template <class Transform> INLINE void pad_output(Real* padded, const Real* packed, Real fill, Transform transform) const {
    const Index rows = out_height, columns = out_width, step = pitch;
    with_lanes([&](auto n) INLINE {
      for (Index x = 0; x < columns; x += n) {
        const FirstLanes<n> inside(columns - x);
        const Real* from = packed + x;
        Real* to = padded + x;
#pragma GCC unroll 4
        for (Index y = 0; y < rows; ++y, from += columns, to += step)
          store(to, inside.select(transform(inside.read(from)), broadcast<n>(fill)));
      }
    });
  }

  // The same for an input plane, which becomes `phases` padded ones.
  template <class Transform> INLINE void pad_input(Real* padded, const Real* packed, Real fill, Transform transform) const {
    if (stride == 1) return pad_output(padded, packed, fill, transform);
    const Index rows = height, columns = width, step = pitch, next_phase = plane;
    with_lanes([&](auto n) INLINE {
      for (Index x = 0; 2 * x < columns; x += n) {
        const FirstLanes<n> left(columns - 2 * x), right(columns - 2 * x - n);
        const Real* from = packed + 2 * x;
        for (Index y = 0; y < rows; ++y, from += columns) {
          const auto a = left.select(transform(left.read(from)), broadcast<n>(fill));
          const auto b = right.select(transform(right.read(from + n)), broadcast<n>(fill));
          Real* const to = padded + (y & 1) * 2 * next_phase + (y >> 1) * step + x;
          store(to, shuffle<EveryOther<0>>(a, b));
          store(to + next_phase, shuffle<EveryOther<1>>(a, b));
        }
      }
    });
  }

  // Makes an input-sized plane from the four output-sized phases of a stride of 2.
  NOINLINE void merge_phases(Real* packed, Image parts) const {
    const Index rows = height, columns = width, step = out_width;
    with_lanes([&](auto n) INLINE {
      for (Index x = 0; x < step; x += n) {
        const FirstLanes<n> inside(step - x), left(columns - 2 * x), right(columns - 2 * x - n);
        Real* to = packed + 2 * x;
        for (Index y = 0; y < rows; ++y, to += columns) {
          const Real* const from = parts[(y & 1) * 2] + (y >> 1) * step + x;
          const auto even = inside.read(from), odd = inside.read(from + parts.pitch);
          left.write(to, shuffle<Interleaved<0>>(even, odd));
          right.write(to + n, shuffle<Interleaved<1>>(even, odd));
        }
      }
    });
  }
};

// Room for `channels` channels of `planes` padded planes each.
class PaddedImage : Buffer, public Image {
 public:
  PaddedImage(const Window& window, Index channels, Index planes, Real fill = 0)
      : Buffer(channels ? 2 * window.margin + channels * planes * window.plane + WINDOW_ROWS * window.pitch : 0, fill),
        Image{Buffer::data + window.margin, planes * window.plane} {}
};

constexpr auto unchanged = [](auto value) { return value; };
