// Average and max pools on one image.
#pragma once
#include <limits>

#include "filters.h"
#include "stage.h"

class AveragePool {
  const Stage& stage;
  const Window& window;
  const PaddedImage padded;  // the input going forward, the result's gradient going backward
  const Unfilter unfilter;
  const Buffer ones, shares;  // a share is 1 / the number of pixels under the window

 public:
  AveragePool(const Stage& stage, Wanted wanted)
      : stage(stage), window(stage.window), padded(window, stage.wiring.most_planes, wanted.input ? 1 : window.phases),
        unfilter(window, wanted.input ? stage.wiring.most_outputs : 0), ones(stage.in_channels * window.area, 1),
        shares(window.pixels) {
    auto covered = [&](Index place, Index side) {
      const Index centre = place * stage.stride, reach = stage.kernel / 2;
      return std::min(centre + reach, side - 1) - std::max<Index>(centre - reach, 0) + 1;
    };
    Real* share = shares.data;
    for (Index y = 0; y < window.out_height; ++y)
      for (Index x = 0; x < window.out_width; ++x)
        *share++ = Real(1) / (covered(y, window.height) * covered(x, window.width));
  }

  NOINLINE void forward(Batch result, Input input, Upcoming& upcoming) const {
    for (Index image = 0; image < input.images; ++image)
      for (const Block& block : stage.wiring.blocks) {
        const Image from = input.planes[image].from(block.first), to = result[image].from(block.first);
        for (Index i = 0; i < block.size(); ++i) window.pad_input(padded[i], from[i], 0, unchanged);
        correlate(to, padded, window, block.sweeps[0], ones.data, upcoming);
        for (Index i = 0; i < block.size(); ++i) take_shares(to[i]);
      }
  }

  NOINLINE void backward(Destination to, Input input, Batch gradient, Upcoming& upcoming) const {
    for (Index image = 0; image < input.images; ++image)
      for (const Block& block : stage.transposed_wiring.blocks) {
        for (Index i = 0; i < block.size(); ++i) {
          take_shares(gradient[image][block.first + i]);
          window.pad_output(padded[i], gradient[image][block.first + i], 0, unchanged);
        }
        const Image sums = unfilter(block.size(), [&](Image out, Index phase) {
          correlate(out, padded, window, block.sweeps[phase], ones.data, upcoming);
        });
        for (Index i = 0; i < block.size(); ++i)
          to.put(image, block.first + i, window.in_pixels, [sum = sums[i]](auto at) { return at(sum); });
      }
  }

  void finish() const {}

 private:
  void take_shares(Real* plane) const {
    assign(plane, window.pixels, [=, share = shares.data](auto at) { return at(plane) * at(share); });
  }
};

class MaxPool {
  static constexpr Real LOWEST = -std::numeric_limits<Real>::infinity();
  static constexpr int ROWS = 4;  // taken together, to hide the latency of each comparison
  const Stage& stage;
  const Window& window;
  const PaddedImage padded, padded_gradient, padded_winners;
  const ScratchImage winners;
  const Unfilter unfilter;

  // Writes an output-sized plane. `fill(n, place, rows)` makes ROWS vectors of n, from `place` in a padded plane down.
  template <class Fill> INLINE void by_tiles(Real* out, Fill fill) const {
    const Index height = window.out_height, width = window.out_width;
    window.with_lanes([&](auto n) INLINE {
      for (Index x = 0; x < width; x += n) {
        const FirstLanes<n> inside(width - x);
        for (Index y = 0; y < height; y += ROWS) {
          Vector<n> rows[ROWS] = {};
          fill(n, y * window.pitch + x, rows);
          UNROLL for (int row = 0; row < ROWS; ++row)
            if (y + row < height) inside.write(out + (y + row) * width + x, rows[row]);
        }
      }
    });
  }

  // Each window's maximum, or the number of the tap that holds it: as in PyTorch, the first, or else the last NaN.
  template <bool NUMBER> NOINLINE void find_maxima(Real* out, const Real* plane, Upcoming& upcoming) const {
    window.pad_input(padded[0], plane, LOWEST, unchanged);
    by_tiles(out, [&](auto n, Index place, auto& found) INLINE {
      upcoming.keep_up(window.area * ROWS * n);
      Vector<n> best[ROWS];
      UNROLL for (int row = 0; row < ROWS; ++row) best[row] = broadcast<n>(LOWEST);
      for (const Tap tap : window.forward.taps)
        UNROLL for (int row = 0; row < ROWS; ++row) {
          const Vector<n> value = load<n>(padded[0] + place + row * window.pitch + tap.offset);
          if (NUMBER) found[row] = value > best[row] ? broadcast<n>(tap.number) : found[row];
          if (NUMBER) found[row] = value != value ? broadcast<n>(tap.number) : found[row];
          best[row] = value > best[row] ? value : best[row];
          best[row] = value != value ? value : best[row];
        }
      if (!NUMBER) std::copy_n(best, ROWS, found);
    });
  }

  NOINLINE void gather_from_winners(Real* out, const Footprint& footprint) const {
    by_tiles(out, [&](auto n, Index place, auto& sums) INLINE {
      for (const Tap tap : footprint.taps)
        UNROLL for (int row = 0; row < ROWS; ++row) {
          const Index from = place + row * window.pitch + tap.offset;
          const Vector<n> gradient = load<n>(padded_gradient[0] + from);
          sums[row] += load<n>(padded_winners[0] + from) == Real(tap.number) ? gradient : Vector<n>{};
        }
    });
  }

 public:
  MaxPool(const Stage& stage, Wanted wanted)
      : stage(stage), window(stage.window), padded(window, 1, window.phases, LOWEST),
        padded_gradient(window, wanted.input, 1), padded_winners(window, wanted.input, 1),
        winners(wanted.input, window.pixels), unfilter(window, wanted.input) {}

  void forward(Batch result, Input input, Upcoming& upcoming) const {
    for (Index image = 0; image < input.images; ++image)
      for (Index c = 0; c < stage.in_channels; ++c)
        find_maxima<false>(result[image][c], input.planes[image][c], upcoming);
  }

  NOINLINE void backward(Destination to, Input input, Batch gradient, Upcoming& upcoming) const {
    for (Index image = 0; image < input.images; ++image)
      for (Index c = 0; c < stage.in_channels; ++c) {
        window.pad_output(padded_gradient[0], gradient[image][c], 0, unchanged);
        find_maxima<true>(winners[0], input.planes[image][c], upcoming);
        window.pad_output(padded_winners[0], winners[0], 0, unchanged);
        const Image sums = unfilter(1, [&](Image out, Index phase) {
          gather_from_winners(out[0], window.transposed[phase]);
        });
        to.put(image, c, window.in_pixels, [sum = sums[0]](auto at) { return at(sum); });
      }
  }

  void finish() const {}
};
