// Dense convolutions of stride 1, padded with zeros. A tile holds one pixel of several images, so all its rows have
// the same taps inside the map, and the padding is neither stored nor multiplied. That is 40% of a 3×3 map's work.
#pragma once
#include "elements.h"

constexpr int ROWS = std::min(REGISTERS / 4, LANES), PANEL = 2 * LANES;  // a tile's rows and channels

struct Span {
  Index first, end;
  Index length() const { return std::max<Index>(end - first, 0); }
};

// The numbers below `count` that `offset` takes to one below `limit`.
inline Span inside(Index count, Index offset, Index limit) {
  return {std::max<Index>(-offset, 0), std::min(count, limit - offset)};
}

// What a tile sums over: `count` runs of `length` words, one run for each row of a kernel or of a map.
struct Runs {
  Index count, length;
  Index offset, step;  // in the tile's rows: where the first begins, and the distance to the next
  const Real* panel;   // the other factor, with PANEL words for each of theirs
  Index panel_step;
  const Real* upcoming = nullptr;  // memory to fetch meanwhile
};

// The words of a run lie STEP apart, and AHEAD upcoming ones are fetched for each. Inlined, GCC would keep the sums in
// memory.
template <int VECTORS, int STEP, int AHEAD = 0>
NOINLINE void multiply(const Real* const* rows, Runs runs, Vector<> (*tile)[VECTORS]) {
  Vector<> sums[ROWS][VECTORS];
  UNROLL for (int k = 0; k < ROWS * VECTORS; ++k) sums[k / VECTORS][k % VECTORS] = Vector<>{};
  for (; runs.count > 0; --runs.count, runs.offset += runs.step, runs.panel += runs.panel_step) {
    const Real* panel = runs.panel;
    for (Index offset = runs.offset, end = offset + runs.length * STEP; offset < end; offset += STEP, panel += PANEL) {
      if constexpr (AHEAD > 0) prefetch(runs.upcoming += AHEAD);
      Vector<> columns[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) columns[v] = in_register(load(panel + v * LANES));
      UNROLL for (int row = 0; row < ROWS; ++row) {
        const Vector<> word = in_every_lane(rows[row] + offset);
        UNROLL for (int v = 0; v < VECTORS; ++v) add_products(sums[row][v], word, columns[v]);
      }
    }
  }
  UNROLL for (int k = 0; k < ROWS * VECTORS; ++k) tile[k / VECTORS][k % VECTORS] = sums[k / VECTORS][k % VECTORS];
}

// The output may be smaller or larger than the input. Their top left pixels coincide.
struct Convolution {
  Index threads, images, kernel;
  Map in, out;

  Index panels() const { return divide_up(out.channels, PANEL); }
  bool is_narrow(Index panel) const { return out.channels - panel * PANEL <= LANES; }

  // Puts a weight in the order that `apply` reads: (panels, taps, words of an input pixel, PANEL). For the gradient of
  // the input, `is_reversed` swaps the weight's inputs with its outputs, and turns its kernels by half a turn.
  void arrange(const Element* weight, bool is_reversed, Element* to) const {
    const Index taps = kernel * kernel, inputs = in.channels, outputs = out.channels;
    in_ranges(panels() * PANEL, threads, [&](Index, Index first, Index end) {
      for (Index word = 0; word < inputs; word += PACKED)
        for (Index output = first; output < end; ++output)
          for (Index input = word; input < word + PACKED; ++input) {
            const Element* from =
                weight + (is_reversed ? (input * outputs + output + 1) * taps - 1 : (output * inputs + input) * taps);
            Element* own =
                to + (output / PANEL * taps * inputs + word) * PANEL + output % PANEL * PACKED + input - word;
            for (Index tap = 0; tap < taps; ++tap)
              own[tap * inputs * PANEL] = output < outputs ? from[is_reversed ? -tap : tap] : 0;
          }
    });
  }

  void apply(const Real* x, const Real* weights, Element* y) const {
    in_ranges(divide_up(images, ROWS) * panels(), threads, [&](Index, Index first, Index end) {
      for (Index part = first; part < end; ++part) {
        const Index image = part / panels() * ROWS, panel = part % panels();
        is_narrow(panel) ? apply_panel<1>(x, weights, y, image, panel) : apply_panel<2>(x, weights, y, image, panel);
      }
    });
  }

  // Each thread adds to its own `sums`, which are (kernel, kernel, inputs, outputs) with channels in whole panels.
  // It regroups `packs` times PACKED images at a time, in its own part of `scratch`.
  void weight_gradient(const Element* x, const Element* slopes, Real* sums, Real* scratch, Index packs) const {
    const Index inputs = round_up(in.channels, PANEL), outputs = panels() * PANEL;
    in_ranges(images, threads, [&](Index thread, Index first, Index end) {
      Real* own = sums + thread * kernel * kernel * inputs * outputs;
      Real* xs = scratch + thread * packs * (in.pixels() * inputs + out.pixels() * outputs);
      Real* gs = xs + packs * in.pixels() * inputs;
      for (Index image = first; image < end; image += packs * PACKED) {
        const Index count = std::min(packs * PACKED, end - image), used = divide_up(count, PACKED);
        regroup(x + image * in.size(), in, count, xs);
        regroup(slopes + image * out.size(), out, count, gs);
        for (Index panel = 0; panel < panels(); ++panel)
          is_narrow(panel) ? correlate<1>(xs, gs, own, used, panel) : correlate<2>(xs, gs, own, used, panel);
      }
    });
  }

 private:
  template <int VECTORS>
  NOINLINE void apply_panel(const Real* x, const Real* weights, Element* y, Index image, Index panel) const {
    const Index words = in.channels / PACKED, reach = kernel / 2, count = std::min<Index>(ROWS, images - image);
    const Real* rows[ROWS];
    for (Index row = 0; row < ROWS; ++row) rows[row] = x + (image + std::min(row, count - 1)) * in.pixels() * words;
    const Index left = out.channels - panel * PANEL, step = out.size();
    const Channels channels[] = {Channels(left), Channels(left - LANES)};
    weights += panel * kernel * kernel * words * PANEL;
    y += image * step + panel * PANEL;
    for (Index i = 0; i < out.height; ++i)
      for (Index j = 0; j < out.width; ++j, y += out.channels) {
        const Span down = inside(kernel, i - reach, in.height), across = inside(kernel, j - reach, in.width);
        const Index corner = (i - reach + down.first) * in.width + j - reach + across.first;
        const Real* taps = weights + (down.first * kernel + across.first) * words * PANEL;
        Vector<> tile[ROWS][VECTORS];
        multiply<VECTORS, 1>(
            rows,
            {down.length(), across.length() * words, corner * words, in.width * words, taps, kernel * words * PANEL},
            tile);
        UNROLL for (int row = 0; row < ROWS; ++row)
          UNROLL for (int v = 0; v < VECTORS; ++v)
            if (row < count) channels[v].write(y + row * step + v * LANES, tile[row][v]);
      }
  }

  // To (panels, pixels, packs, PANEL), where a sum over a row of pixels and over the images reads straight ahead.
  static void regroup(const Element* from, Map map, Index images, Real* to) {
    for (Index channel = 0; channel < map.channels; channel += PANEL) {
      const Channels low(map.channels - channel), high(map.channels - channel - LANES);
      for (Index pixel = 0; pixel < map.pixels(); ++pixel)
        for (Index image = 0; image < images; image += PACKED, to += PANEL) {
          const Element* own = from + image * map.size() + pixel * map.channels + channel;
          store(to, low.packed(own, map.size(), images - image));
          store(to + LANES, high.packed(own + LANES, map.size(), images - image));
        }
    }
  }

  template <int VECTORS>
  NOINLINE void correlate(const Real* xs, const Real* gs, Real* sums, Index packs, Index panel) const {
    const Index reach = kernel / 2, inputs = round_up(in.channels, PANEL), outputs = panels() * PANEL;
    gs += panel * out.pixels() * packs * PANEL;
    for (Index input = 0; input < in.channels; input += ROWS) {
      const Real* rows[ROWS];
      UNROLL for (int row = 0; row < ROWS; ++row)
        rows[row] = xs + input / PANEL * in.pixels() * packs * PANEL + input % PANEL + row;
      for (Index tap = 0; tap < kernel * kernel; ++tap) {
        const Index di = tap / kernel - reach, dj = tap % kernel - reach;
        const Span down = inside(out.height, di, in.height), across = inside(out.width, dj, in.width);
        const Index corner = (down.first + di) * in.width + across.first + dj, pixel = packs * PANEL;
        const Real* slopes = gs + (down.first * out.width + across.first) * pixel;
        Vector<> tile[ROWS][VECTORS];
        multiply<VECTORS, PANEL>(
            rows,
            {down.length(), across.length() * packs, corner * pixel, in.width * pixel, slopes, out.width * pixel},
            tile);
        Real* to = sums + (tap * inputs + input) * outputs + panel * PANEL;
        UNROLL for (int row = 0; row < ROWS; ++row, to += outputs)
          UNROLL for (int v = 0; v < VECTORS; ++v) store(to + v * LANES, load(to + v * LANES) + tile[row][v]);
      }
    }
  }
};
