// Where a sliding window's taps lie, and the copies that put them there.
//
// A channel is first copied into padded planes, one for each (row, column) phase of the stride. Every tap is then a
// fixed offset into them, whatever the size, stride and dilation. Neighbouring rows and planes share their padding.
#pragma once
#include "planes.h"

constexpr int WINDOW_ROWS = 8, TALLEST_COLUMN = 7;  // sums and weights that fit in the registers together

struct Tap { Index offset, number; };

// Columns of equally many taps, which are `gap` rows apart in one phase.
struct Columns {
  Index taps, gap, weight_step;
  std::vector<Tap> tops;
};

// The taps that make one output plane, in columns for the filters and one by one for the maximum.
struct Footprint {
  std::vector<Columns> columns;
  std::vector<Tap> taps;  // in row-major order

  void add_column(Tap top, Index height, Index gap, Index weight_step) {
    const auto alike = std::find_if(columns.begin(), columns.end(), [&](const Columns& some) {
      return some.taps == height;
    });
    (alike == columns.end() ? columns.emplace_back(Columns{height, gap, weight_step, {}}) : *alike).tops.push_back(top);
  }
};

// One vector of each of WINDOW_ROWS rows of the output.
struct Tile {
  Index padded, packed;  // its offsets in the two kinds of plane
  Index rows, lanes;     // that exist
  bool whole;
};

struct Window {
  Index height, width, stride, phases, out_height, out_width, in_pixels, pixels, area;
  Index lanes;                 // of the vectors that cover a row
  Index pitch, plane, margin;  // the length of a padded row, the size of a plane, and the padding before the first
  std::vector<Tile> tiles;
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
    const Index gap = skip * dilation / stride, tallest = gap <= 2 ? TALLEST_COLUMN : 1;
    for (Index x = 0; x < size; ++x)
      for (Index top = 0; top < skip; ++top)
        for (Index y = top; y < size; y += skip * tallest) {
          const Index taps = std::min(divide_up(size - y, skip), tallest), last_y = y + (taps - 1) * skip;
          forward.add_column(forward.taps[y * size + x], taps, gap, skip * size);
          transposed[phase(y, x)].add_column({-shift(last_y, x), last_y * size + x}, taps, gap, -skip * size);
        }

    for (Index y = 0; y < out_height; y += WINDOW_ROWS)
      for (Index x = 0; x < out_width; x += lanes) {
        const Index rows = out_height - y, columns = out_width - x;
        tiles.push_back({y * pitch + x, y * out_width + x, rows, columns, rows >= WINDOW_ROWS && columns >= lanes});
      }
  }

  // Calls `body` with `lanes` as a constant.
  template <class Body> INLINE void with_lanes(Body body) const {
    if (NARROW_LANES == LANES || lanes == LANES) body(Constant<LANES>{});
    else body(Constant<NARROW_LANES>{});
  }

  // Calls `body(n, x, left, right)` for each vector of n along an output's row. The last two are the lanes that exist
  // of the STRIDE vectors under it, in a row that is `columns` long.
  template <int STRIDE, class Body> INLINE void along_row(Index columns, Body body) const {
    with_lanes([&](auto n) INLINE {
      Index x = 0;
      for (; STRIDE * (x + n) <= columns; x += n) body(n, x, AllLanes<n>{}, AllLanes<n>{});
      if (const Index rest = columns - STRIDE * x) body(n, x, FirstLanes<n>(rest), FirstLanes<n>(rest - n));
    });
  }

  // Copies `transform` of an output-sized plane into a padded one, whose padding already holds `fill`.
  template <class Transform>
  INLINE void pad_output(Real* padded, const Real* packed, Real fill, Transform transform) const {
    const Index rows = out_height, columns = out_width, step = pitch;
    along_row<1>(columns, [&](auto n, Index x, auto inside, auto) INLINE {
      const Real* from = packed + x;
      Real* to = padded + x;
      repeat(rows, [&](Index) INLINE {
        store(to, inside.select(transform(inside.read(from)), broadcast<n>(fill)));
        from += columns, to += step;
      });
    });
  }

  // The same for an input plane, which becomes `phases` padded ones.
  template <class Transform>
  INLINE void pad_input(Real* padded, const Real* packed, Real fill, Transform transform) const {
    if (stride == 1) return pad_output(padded, packed, fill, transform);
    const Index rows = height, columns = width, step = pitch, next_phase = plane;
    along_row<2>(columns, [&](auto n, Index x, auto left, auto right) INLINE {
      for (Index phase = 0; phase < 2; ++phase) {
        const Real* from = packed + phase * columns + 2 * x;
        Real* to = padded + 2 * phase * next_phase + x;
        for (Index y = phase; y < rows; y += 2, from += 2 * columns, to += step) {
          const auto a = left.select(transform(left.read(from)), broadcast<n>(fill));
          const auto b = right.select(transform(right.read(from + n)), broadcast<n>(fill));
          store(to, every_other<0>(a, b));
          store(to + next_phase, every_other<1>(a, b));
        }
      }
    });
  }

  // Makes an input-sized plane from the four output-sized phases of a stride of 2, which may be read past their ends.
  NOINLINE void merge_phases(Real* packed, Image parts) const {
    const Index rows = height, columns = width, step = out_width;
    along_row<2>(columns, [&](auto n, Index x, auto left, auto right) INLINE {
      for (Index phase = 0; phase < 2; ++phase) {
        const Real* from = parts[2 * phase] + x;
        Real* to = packed + phase * columns + 2 * x;
        for (Index y = phase; y < rows; y += 2, from += step, to += 2 * columns) {
          const auto even = load<n>(from), odd = load<n>(from + parts.pitch);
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
