// K×K filters over padded planes, and their gradients.
#pragma once
#include "stage.h"
#include "upcoming.h"

// Calls `body` with the window's lanes and the sweep's taps and gap as constants, so that loops unroll into registers.
template <int TAPS = TALLEST_COLUMN, class Body> void with_shape(const Window& window, const Sweep& sweep, Body body) {
  auto with_gap = [&](auto gap) { window.with_lanes([&](auto n) { body(n, Constant<TAPS>{}, gap); }); };
  if constexpr (TAPS == 1) with_gap(Constant<1>{});
  else if (sweep.taps < TAPS) with_shape<TAPS - 1>(window, sweep, body);
  else if (sweep.gap == 1) with_gap(Constant<1>{});
  else with_gap(Constant<2>{});
}

// Calls `use(row, tap, value)` for each row of a tile and each tap of a column. Rows share their loads.
template <int N, int TAPS, int GAP, class Use> INLINE inline void slide_down(const Real* from, Stride pitch, Use use) {
  pitch.walk<WINDOW_ROWS + (TAPS - 1) * GAP>(from, [&](int line, const Real* place) INLINE {
    const Vector<N> value = in_register(load<N>(place));
    UNROLL for (int tap = 0; tap < TAPS; ++tap)
      if (const int row = line - tap * GAP; row >= 0 && row < WINDOW_ROWS) use(row, tap, value);
  });
}

// Calls `body(row, lanes, place)` for each of a tile's rows that exists in an output-sized plane.
template <int N, class Body> INLINE inline void for_rows(const Tile& tile, Real* plane, Stride width, Body body) {
  if (__builtin_expect(tile.whole, true)) {
    width.walk<WINDOW_ROWS>(plane + tile.packed, [&](int row, Real* place) INLINE { body(row, AllLanes<N>{}, place); });
  } else {
    const FirstLanes<N> inside(tile.lanes);
    width.walk<WINDOW_ROWS>(plane + tile.packed, [&, rows = tile.rows](int row, Real* place) INLINE {
      if (row < rows) body(row, inside, place);
    });
  }
}

template <int N, int TAPS, int GAP>
NOINLINE void correlate_sweep(Image out, bool adding, const Real* padded, const Window& window, const Sweep& sweep,
                              const Real* filters, Upcoming& upcoming) {
  const Stride pitch(window.pitch), width(window.out_width), weight_step(sweep.weight_step);
  for (const auto& places : sweep.outputs) {
    const Sweep::Place *const first = places.data(), *const last = first + places.size();
    for (const Tile& tile : window.tiles) {
      upcoming.keep_up((last - first) * TAPS * WINDOW_ROWS * N);
      Vector<N> sums[WINDOW_ROWS] = {};
      for (const Sweep::Place* column = first; column != last; ++column) {
        Vector<N> weights[TAPS];
        weight_step.walk<TAPS>(filters + column->weight, [&](int tap, const Real* weight) INLINE {
          weights[tap] = broadcast<N>(*weight);
        });
        const Real* const top = padded + tile.padded + column->value;
        slide_down<N, TAPS, GAP>(top, pitch, [&](int row, int tap, Vector<N> value) INLINE {
          add_product(sums[row], weights[tap], value);
        });
      }
      auto add = [&](int row, auto lanes, Real* place) INLINE { lanes.write(place, lanes.read(place) + sums[row]); };
      auto assign = [&](int row, auto lanes, Real* place) INLINE { lanes.write(place, sums[row]); };
      if (adding) for_rows<N>(tile, out.data, width, add);
      else for_rows<N>(tile, out.data, width, assign);
    }
    out = out.from(1);
  }
}

// Makes each output of a block. Without any sweep, it leaves them as they are.
NOINLINE inline void correlate(Image out, Image padded, const Window& window, const Sweeps& sweeps, const Real* filters,
                               Upcoming& upcoming) {
  for (const Sweep& sweep : sweeps)
    with_shape(window, sweep, [&](auto n, auto taps, auto gap) {
      correlate_sweep<n, taps, gap>(out, &sweep != sweeps.data(), padded.data, window, sweep, filters, upcoming);
    });
}

template <int N, int TAPS, int GAP>
NOINLINE void add_sweep_gradients(Real* sums, const Real* padded, const Window& window, const Sweep& sweep,
                                  Image gradients, Upcoming& upcoming) {
  const Stride pitch(window.pitch), width(window.out_width), weight_step(sweep.weight_step * N);
  for (const auto& places : sweep.outputs) {
    const Sweep::Place *const first = places.data(), *const last = first + places.size();
    for (const Tile& tile : window.tiles) {
      upcoming.keep_up((last - first) * TAPS * WINDOW_ROWS * N);
      Vector<N> gradient[WINDOW_ROWS] = {};
      for_rows<N>(tile, gradients.data, width, [&](int row, auto lanes, Real* place) INLINE {
        gradient[row] = lanes.read(place);
      });
      const Real* const corner = padded + tile.padded;
      for (const Sweep::Place* column = first; column != last; ++column) {
        Vector<N> sum[TAPS];
        slide_down<N, TAPS, GAP>(corner + column->value, pitch, [&](int row, int tap, Vector<N> value) INLINE {
          if (row == 0) sum[tap] = gradient[row] * value;
          else add_product(sum[tap], gradient[row], value);
        });
        weight_step.walk<TAPS>(sums + column->weight * N, [&](int tap, Real* to) INLINE {
          store(to, load<N>(to) + sum[tap]);
        });
      }
    }
    gradients = gradients.from(1);
  }
}

// Adds each weight's gradient to its own vector of `window.lanes` in `sums`, from those of a block's outputs.
NOINLINE inline void add_filter_gradients(Real* sums, Image padded, const Window& window, const Sweeps& sweeps,
                                          Image gradients, Upcoming& upcoming) {
  for (const Sweep& sweep : sweeps)
    with_shape(window, sweep, [&](auto n, auto taps, auto gap) {
      add_sweep_gradients<n, taps, gap>(sums, padded.data, window, sweep, gradients, upcoming);
    });
}

// The gradients of the input planes of one block of a transposed wiring.
class Unfilter {
  const Window& window;
  const Buffer phases;  // zero where no tap reaches
  const ScratchImage merged;

 public:
  Unfilter(const Window& window, Index planes)
      : window(window), phases(window.stride == 1 || !planes ? 0 : planes * window.phases * window.pixels + LANES, 0),
        merged(planes, window.in_pixels) {}

  // `make(out, phase)` fills one phase of each of `count` planes.
  template <class Make> Image operator()(Index count, Make make) const {
    if (window.stride == 1) {
      make(merged, 0);
      return merged;
    }
    const Image parts = {phases.data, window.pixels};
    for (Index phase = 0; phase < window.phases; ++phase)
      make(Image{parts[phase], window.phases * parts.pitch}, phase);
    for (Index i = 0; i < count; ++i) window.merge_phases(merged[i], parts.from(i * window.phases));
    return merged;
  }
};

// A stage's ReLU and filters on one image, at any geometry.
class PaddedFilters {
  const Stage& stage;
  const Window& window;
  const Real* const filters;
  const PaddedImage padded, padded_gradient;
  const Unfilter unfilter;

  NOINLINE void activate(Input input, Index image, const Block& block) const {
    Index place = 0;
    for (const Index c : block.planes)
      window.pad_input(padded[place++], input.planes[image][c], 0, activation(input, c));
  }

 public:
  PaddedFilters(const Stage& stage, const Real* filters, Wanted wanted)
      : stage(stage), window(stage.window), filters(filters), padded(window, stage.wiring.most_planes, window.phases),
        padded_gradient(window, wanted.input ? stage.transposed_wiring.most_planes : 0, 1),
        unfilter(window, wanted.input ? stage.transposed_wiring.most_outputs : 0) {}

  Index lanes() const { return window.lanes; }  // that each weight has in `sums`

  void apply(Image out, Input input, Index image, Upcoming& upcoming) const {
    for (const Block& block : stage.wiring.blocks) {
      activate(input, image, block);
      correlate(out.from(block.first), padded, window, block.sweeps[0], filters, upcoming);
    }
  }

  NOINLINE void give_input_gradient(Destination to, Input input, Index image, Image gradient,
                                    Upcoming& upcoming) const {
    for (const Block& block : stage.transposed_wiring.blocks) {
      Index place = 0;
      for (const Index m : block.planes) window.pad_output(padded_gradient[place++], gradient[m], 0, unchanged);
      const Image gradients = unfilter(block.size(), [&](Image out, Index phase) {
        correlate(out, padded_gradient, window, block.sweeps[phase], filters, upcoming);
      });
      for (Index i = 0; i < block.size(); ++i)
        back_through_relu(to, input, image, block.first + i, gradients[i], window.in_pixels);
    }
  }

  // Adds the filters' gradients to `sums`, unless that is null. It may then replace `gradient` by the outputs.
  void revisit(Real* sums, bool replacing, Input input, Index image, Image gradient, Upcoming& upcoming) const {
    for (const Block& block : stage.wiring.blocks) {
      activate(input, image, block);
      if (sums) add_filter_gradients(sums, padded, window, block.sweeps[0], gradient.from(block.first), upcoming);
      if (replacing) correlate(gradient.from(block.first), padded, window, block.sweeps[0], filters, upcoming);
    }
  }
};
