// Dense convolutions by minimal filtering. A patch of 6×6 inputs takes 36 products, where its outputs would take 144
// with a 3×3 kernel, and 100 with a 5×5 one. Sums of bfloat16 would round too much, so it has no such form.
#pragma once
#include "convolution.h"
#include "transforms.h"

constexpr int PATCHES = 32, SUMMED_PATCHES = 48;           // that a thread takes at a time, to keep them in its cache
constexpr int POINT_STEP = SUMMED_PATCHES * PANEL + LINE;  // a round one would put all points in one set of the cache
static_assert(PATCHES < SUMMED_PATCHES, "both kernels take a scratch of one size");

// The scratch, in words, is the transformed weights and then a part for each thread.
inline Index weights_words(const Convolution& shape) { return shape.panels() * POINTS * shape.in.channels * PANEL; }
inline Index threads_words(const Convolution& shape) {
  return (divide_up(shape.in.channels, PANEL) + 1) * POINTS * POINT_STEP;
}

template <int KERNEL> struct Winograd : Convolution {
  static constexpr int OUTPUTS = SIDE + 1 - KERNEL;  // of a patch, along each side
  static constexpr auto OF_INPUTS = vanishing();
  static constexpr auto OF_KERNEL = powers<KERNEL>(true);
  static constexpr auto OF_SLOPES = powers<OUTPUTS>(false);
  static constexpr auto TO_KERNEL = OF_KERNEL.transposed();
  static constexpr auto TO_OUTPUTS = OF_SLOPES.transposed();

  // `weights` are as `arrange` leaves them.
  void apply(const Real* x, const Real* weights, Real* scratch, Real* y) const {
    transform_weights(weights, scratch);
    in_ranges(patches(), threads, [&](Index thread, Index first, Index end) {
      Real* products = scratch + weights_words(*this) + thread * threads_words(*this);
      Real* xs = products + POINTS * POINT_STEP;
      const Index width = round_up(in.channels, PANEL);
      for (; first < end; first += PATCHES) {
        const Span block{first, std::min(first + PATCHES, end)};
        spread<OF_INPUTS>(x, in, KERNEL / 2, block, {0, in.channels}, xs, {POINTS * width, width, PANEL});
        for (Index panel = 0; panel < panels(); ++panel)
          is_narrow(panel) ? apply_panel<1>(xs, scratch, products, y, block, panel)
                           : apply_panel<2>(xs, scratch, products, y, block, panel);
      }
    });
  }

  // `sums` are as in the direct form.
  void weight_gradient(const Real* x, const Real* slopes, Real* sums, Real* scratch) const {
    const Index words = KERNEL * KERNEL * round_up(in.channels, PANEL) * panels() * PANEL;
    const Steps steps{PANEL, POINT_STEP, POINTS * POINT_STEP};
    in_ranges(patches(), threads, [&](Index thread, Index first, Index end) {
      Real *gs = scratch + thread * threads_words(*this), *xs = gs + steps.panel, *own = sums + thread * words;
      for (; first < end; first += SUMMED_PATCHES) {
        const Span block{first, std::min(first + SUMMED_PATCHES, end)};
        spread<OF_INPUTS>(x, in, KERNEL / 2, block, {0, in.channels}, xs, steps);
        for (Index panel = 0; panel < panels(); ++panel) {
          const Span channels{panel * PANEL, std::min((panel + 1) * PANEL, out.channels)};
          spread<OF_SLOPES>(slopes, out, 0, block, channels, gs, steps);
          is_narrow(panel) ? correlate<1>(xs, gs, own + channels.first, block.length())
                           : correlate<2>(xs, gs, own + channels.first, block.length());
        }
      }
    });
  }

 private:
  struct Steps { Index patch, point, panel; };

  // The part of a square that lies in its map.
  struct Window {
    Index corner;  // in words, from the first image
    Span down, across;

    bool has(int i, int j) const { return down.first <= i && i < down.end && across.first <= j && j < across.end; }
  };

  Index patches() const { return images * divide_up(out.height, OUTPUTS) * divide_up(out.width, OUTPUTS); }

  // It begins `margin` pixels before the patch's outputs.
  Window window(Index patch, Map map, Index margin) const {
    const Index down = divide_up(out.height, OUTPUTS), across = divide_up(out.width, OUTPUTS), row = patch / across;
    const Index top = row % down * OUTPUTS - margin, left = patch % across * OUTPUTS - margin;
    const Index corner = row / down * map.size() + (top * map.width + left) * map.channels;
    return {corner, inside(SIDE, top, map.height), inside(SIDE, left, map.width)};
  }

  // To (panels, points, inputs, PANEL).
  void transform_weights(const Real* weights, Real* to) const {
    const Index words = in.channels * PANEL;
    in_ranges(panels() * words / LANES, threads, [&](Index, Index first, Index end) {
      for (Index word = first * LANES; word < end * LANES; word += LANES) {
        const Real* from = weights + word / words * KERNEL * KERNEL * words + word % words;
        Real* own = to + word / words * POINTS * words + word % words;
        transform<OF_KERNEL>([&](int i, int j) INLINE { return load(from + (i * KERNEL + j) * words); },
                             [&](int i, int j, Vector<> value) INLINE { store(own + (i * SIDE + j) * words, value); });
      }
    });
  }

  // Takes some channels of a block's patches to their points.
  template <const auto& MATRIX>
  NOINLINE void spread(
      const Real* maps, Map map, Index margin, Span block, Span channels, Real* to, Steps steps) const {
    for (Index patch = block.first; patch < block.end; ++patch, to += steps.patch) {
      const Window square = window(patch, map, margin);
      for (Index channel = 0; channel < channels.length(); channel += LANES) {
        const Channels lanes(channels.length() - channel);
        const Index from = square.corner + channels.first + channel;
        Real* own = to + channel / PANEL * steps.panel + channel % PANEL;
        transform<MATRIX>(
            [&](int i, int j) INLINE {
              return square.has(i, j) ? lanes.read(maps + (from + (i * map.width + j) * map.channels)) : Vector<>{};
            },
            [&](int i, int j, Vector<> value) INLINE { store(own + (i * SIDE + j) * steps.point, value); });
      }
    }
  }

  template <int VECTORS>
  NOINLINE void apply_panel(
      const Real* xs, const Real* weights, Real* scratch, Real* y, Span block, Index panel) const {
    constexpr int AHEAD = PANEL * ROWS / PATCHES;  // so a point's tiles fetch the next one's weights between them
    // Here and in `correlate`, a spare row keeps the points in different sets of the cache.
    const auto products = reinterpret_cast<Vector<> (*)[PATCHES + 1][VECTORS]>(scratch);
    const Index width = round_up(in.channels, PANEL), words = in.channels * PANEL, count = block.length();
    weights += panel * POINTS * words;
    for (Index point = 0; point < POINTS; ++point, weights += words)
      for (Index patch = 0; patch < count; patch += ROWS) {
        const Real* rows[ROWS];
        UNROLL for (int row = 0; row < ROWS; ++row) rows[row] = xs + std::min(patch + row, count - 1) * POINTS * width;
        const Real* upcoming = weights + words + patch / ROWS * AHEAD * in.channels;
        const Runs runs{1, in.channels, point * width, 0, weights, 0, upcoming};
        multiply<VECTORS, 1, AHEAD>(rows, runs, products[point] + patch);
      }
    for (Index patch = 0; patch < count; ++patch) {
      const Window square = window(block.first + patch, out, 0);
      for (int v = 0; v < VECTORS; ++v) {
        const Channels lanes(out.channels - panel * PANEL - v * LANES);
        Real* own = y + square.corner + panel * PANEL + v * LANES;
        transform<TO_OUTPUTS>([&](int i, int j) INLINE { return products[i * SIDE + j][patch][v]; },
                              [&](int i, int j, Vector<> value) INLINE {
                                if (square.has(i, j)) lanes.write(own + (i * out.width + j) * out.channels, value);
                              });
      }
    }
  }

  template <int VECTORS> NOINLINE void correlate(const Real* xs, const Real* gs, Real* sums, Index count) const {
    const Index outputs = panels() * PANEL, tap = round_up(in.channels, PANEL) * outputs;
    for (Index input = 0; input < in.channels; input += ROWS) {
      const Real* rows[ROWS];
      UNROLL for (int row = 0; row < ROWS; ++row)
        rows[row] = xs + input / PANEL * POINTS * POINT_STEP + input % PANEL + row;
      Vector<> tiles[POINTS][ROWS + 1][VECTORS];
      for (Index point = 0; point < POINTS; ++point)
        multiply<VECTORS, PANEL>(rows, {1, count, point * POINT_STEP, 0, gs + point * POINT_STEP, 0}, tiles[point]);
      for (int k = 0; k < ROWS * VECTORS; ++k) {
        Real* own = sums + (input + k / VECTORS) * outputs + k % VECTORS * LANES;
        transform<TO_KERNEL>([&](int i, int j) INLINE { return tiles[i * SIDE + j][k / VECTORS][k % VECTORS]; },
                             [&](int i, int j, Vector<> value) INLINE {
                               Real* to = own + (i * KERNEL + j) * tap;
                               store(to, load(to) + value);
                             });
      }
    }
  }
};
