// K×K filters over padded planes, and their gradients. A tile is one vector of each of WINDOW_ROWS rows.
#pragma once
#include "window.h"
#include "wiring.h"

// Calls `body` with the patch's rows and gap as constants, so that its loops unroll into registers.
template <int ROWS = TALLEST_PATCH, class Body> INLINE inline void with_shape(const Patch& patch, Body body) {
  if constexpr (ROWS == 1) body(Constant<1>{}, Constant<1>{});
  else if (patch.rows < ROWS) with_shape<ROWS - 1>(patch, body);
  else if (patch.gap == 1) body(Constant<ROWS>{}, Constant<1>{});
  else body(Constant<ROWS>{}, Constant<2>{});
}

// Calls `use(row, tap, value)` for each row of a tile and each tap in one column of a patch. Rows share their loads.
template <int N, int TAPS, int GAP, class Use> INLINE inline void slide_down(const Real* from, Index pitch, Use use) {
  UNROLL for (int line = 0; line < WINDOW_ROWS + (TAPS - 1) * GAP; ++line) {
    const Vector<N> value = in_register(load<N>(from));
    from += pitch;
    asm("" : "+r"(from));  // or GCC keeps every row's offset, and runs out of registers
    UNROLL for (int tap = 0; tap < TAPS; ++tap)
      if (const int row = line - tap * GAP; row >= 0 && row < WINDOW_ROWS) use(row, tap, value);
  }
}

// Makes each output of a block. For every pixel that it makes, it prefetches one from `upcoming` on.
template <int N>
NOINLINE void correlate_in(Image out, Image padded, const Window& window, const Footprint& footprint,
                           const Block& block, const Real* filters, const Real* upcoming) {
  const Index pitch = window.pitch, height = window.out_height, width = window.out_width;
  for (const Links& links : block.outputs) {
    for (Index y = 0; y < height; y += WINDOW_ROWS)
      for (Index x = 0; x < width; x += N) {
        if (upcoming) {
          UNROLL for (int i = 0; i < WINDOW_ROWS * N; i += LINE) prefetch(upcoming + i);
          upcoming += WINDOW_ROWS * std::min<Index>(N, width - x);
        }
        Vector<N> sums[WINDOW_ROWS] = {};
        for (const Link link : links)
          for (const Patch& patch : footprint.patches)
            with_shape(patch, [&](auto rows, auto gap) INLINE {
              constexpr int taps = rows;
              const Real* from = padded[link.plane] + y * pitch + x + patch.offset;
              const Real* column = filters + link.filter * window.area + patch.first_weight;
              for (Index left = patch.columns; left--; from += patch.gap, column += patch.weight_column_step) {
                Vector<N> weights[taps];
                UNROLL for (int k = 0; k < taps; ++k) weights[k] = broadcast<N>(column[k * patch.weight_row_step]);
                slide_down<N, taps, gap>(from, pitch, [&](int row, int tap, Vector<N> value) INLINE {
                  sums[row] += weights[tap] * value;
                });
              }
            });
        const FirstLanes<N> inside(width - x);
        UNROLL for (int row = 0; row < WINDOW_ROWS; ++row)
          if (y + row < height) inside.write(out.data + (y + row) * width + x, sums[row]);
      }
    out = out.from(1);
  }
}

inline void correlate(Image out, Image padded, const Window& window, const Footprint& footprint, const Block& block,
                      const Real* filters, const Real* upcoming = nullptr) {
  window.with_lanes([&](auto n) { correlate_in<n>(out, padded, window, footprint, block, filters, upcoming); });
}

// Adds each weight's gradient to its own vector of `window.lanes` in `sums`, from those of a block's outputs.
template <int N>
NOINLINE void add_filter_gradients(Real* sums, Image padded, const Window& window, const Block& block,
                                   Image gradients) {
  const Index pitch = window.pitch, height = window.out_height, width = window.out_width;
  for (const Links& links : block.outputs) {
    for (Index y = 0; y < height; y += WINDOW_ROWS)
      for (Index x = 0; x < width; x += N) {
        const FirstLanes<N> inside(width - x);
        Vector<N> gradient[WINDOW_ROWS];
        UNROLL for (int row = 0; row < WINDOW_ROWS; ++row)
          gradient[row] = y + row < height ? inside.read(gradients.data + (y + row) * width + x) : Vector<N>{};
        for (const Link link : links)
          for (const Patch patch : window.forward.patches)
            with_shape(patch, [&](auto rows, auto gap) INLINE {
              constexpr int taps = rows;
              const Real* from = padded[link.plane] + y * pitch + x + patch.offset;
              Real* column = sums + (link.filter * window.area + patch.first_weight) * N;
              for (Index left = patch.columns; left--; from += patch.gap, column += patch.weight_column_step * N) {
                Vector<N> sum[taps] = {};
                slide_down<N, taps, gap>(from, pitch, [&](int row, int tap, Vector<N> value) INLINE {
                  sum[tap] += gradient[row] * value;
                });
                Real* to = column;
                UNROLL for (int k = 0; k < taps; ++k, to += patch.weight_row_step * N) store(to, load<N>(to) + sum[k]);
              }
            });
      }
    gradients = gradients.from(1);
  }
}

// The gradients of the input planes of one block of a transposed wiring.
class Unfilter {
  const Window& window;
  const ScratchImage phases, merged;

 public:
  Unfilter(const Window& window, Index planes)
      : window(window), phases(window.stride == 1 ? 0 : planes * window.phases, window.pixels),
        merged(planes, window.in_pixels) {}

  // `make(out, footprint)` fills one phase of each of `count` planes.
  template <class Make> Image operator()(Index count, Make make) const {
    if (window.stride == 1) {
      make(merged, window.transposed[0]);
      return merged;
    }
    for (Index phase = 0; phase < window.phases; ++phase)
      make(Image{phases[phase], window.phases * phases.pitch}, window.transposed[phase]);
    for (Index i = 0; i < count; ++i) window.merge_phases(merged[i], phases.from(i * window.phases));
    return merged;
  }
};
