// A sliding window over one channel of one image.
//
// The input is first copied into zero-padded planes, one for each (row, column) phase of the stride. Every
// tap of the window is then a fixed offset into them, whatever the size, stride and dilation.
#pragma once
#include "vectors.h"

template <class T> struct Window {
  static constexpr Index L = LANES<T>;
  static constexpr int SPOT_BLOCK = 8, TAP_BLOCK = 9;  // as many sums as stay in registers

  struct Tap { Index number, offset; };
  struct Spot { Index padded, packed; };  // where one vector of an output row starts

  const Index height, width, stride, out_height, out_width, pixels;
  Index pitch, origin, plane;  // of a padded plane: row length, place of pixel (0, 0), and size
  std::vector<Tap> taps;
  std::vector<std::vector<Tap>> transposed;  // for each phase, the taps that read it, reversed
  std::vector<Spot> spots;
  Index spot_count;
  Vector<T> inside = {};  // positive in the lanes of a row's last vector that lie inside the row

  Window(Index height, Index width, Index size, Index stride, Index dilation)
      : height(height), width(width), stride(stride), out_height((height + stride - 1) / stride),
        out_width((width + stride - 1) / stride), pixels(out_height * out_width), transposed(stride * stride) {
    const Index padding = (size - 1) / 2 * dilation, halo = (padding + stride - 1) / stride;
    pitch = round_up(out_width + halo, L);  // one row's right padding is the next row's left
    origin = halo * pitch + round_up(halo, L);
    plane = 2 * origin + out_height * pitch;
    for (Index number = 0; number < size * size; ++number) {
      const Index y = number / size * dilation - padding + halo * stride;
      const Index x = number % size * dilation - padding + halo * stride;
      const Index phase = y % stride * stride + x % stride;
      const Index shift = (y / stride - halo) * pitch + x / stride - halo;
      taps.push_back({number, phase * plane + shift});
      transposed[phase].push_back({number, -shift});
    }
    for (Index y = 0; y < out_height; ++y)
      for (Index x = 0; x < out_width; x += L) spots.push_back({origin + y * pitch + x, y * out_width + x});
    spot_count = spots.size();
    spots.resize(round_up(spot_count, SPOT_BLOCK), spots.back());
    for (Index lane = 0; lane <= (out_width - 1) % L; ++lane) inside[lane] = 1;
  }

  Index padded_size() const { return stride * stride * plane; }

  // Copies an output-sized array, which has a vector of slack after it, into a padded plane.
  void pad_output(T* padded, const T* packed, T fill = 0) const {
    const Index last = (out_width - 1) / L * L, rows = out_height, from_step = out_width, to_step = pitch;
    const auto keep = inside > 0;
    const Vector<T> filler = Vector<T>{} + fill;
    T* to = padded + origin;
    for (Index y = 0; y < rows; ++y, to += to_step, packed += from_step) {
      for (Index x = 0; x < last; x += L) store(to + x, load(packed + x));
      store(to + last, keep ? load(packed + last) : filler);
    }
  }

  void pad_input(T* padded, const T* packed, T fill = 0) const {
    if (stride == 1) return pad_output(padded, packed, fill);
    for (Index y = 0; y < height; ++y) {
      T* __restrict even = padded + y % 2 * 2 * plane + origin + y / 2 * pitch;
      T* __restrict odd = even + plane;
      const T* __restrict row = packed + y * width;
      const Index pairs = width / 2;
      for (Index x = 0; x < pairs; ++x) even[x] = row[2 * x], odd[x] = row[2 * x + 1];
      if (width % 2) even[pairs] = row[width - 1];
    }
  }

  // The inverse of pad_input, from planes that lie `plane_step` apart and have rows of `row_step`.
  void merge_phases(T* packed, const T* planes, Index plane_step, Index row_step) const {
    for (Index y = 0; y < height; ++y) {
      const T* __restrict even = planes + y % stride * stride * plane_step + y / stride * row_step;
      T* __restrict row = packed + y * width;
      if (stride == 1) {
        std::copy_n(even, width, row);
        continue;
      }
      const Index pairs = width / 2;
      for (Index x = 0; x < pairs; ++x) row[2 * x] = even[x], row[2 * x + 1] = even[plane_step + x];
      if (width % 2) row[width - 1] = even[pairs];
    }
  }

  // Sums weighted taps of `inputs` padded channels. A row's last vector spills into the next row, which is
  // written later; `out` needs a vector of slack.
  void correlate(T* out, const T* padded, Index inputs, const std::vector<Tap>& used, const T* weights) const {
    for (const Spot *spot = spots.data(), *end = spot + spots.size(); spot < end; spot += SPOT_BLOCK) {
      Vector<T> sums[SPOT_BLOCK] = {};
      for (Index input = 0; input < inputs; ++input) {
        const T* from[SPOT_BLOCK];
        for (int k = 0; k < SPOT_BLOCK; ++k) from[k] = padded + input * padded_size() + spot[k].padded;
        const T* kernel = weights + input * taps.size();
        for (const Tap& tap : used)
          for (int k = 0; k < SPOT_BLOCK; ++k) sums[k] += kernel[tap.number] * load(from[k] + tap.offset);
      }
      for (int k = 0; k < SPOT_BLOCK; ++k) store(out + spot[k].packed, sums[k]);
    }
  }

  // The gradient of one input channel, from the padded gradient of an output. `phases` is scratch.
  void correlate_transposed(T* out, const T* padded_gradient, const T* weights, T* phases) const {
    if (stride == 1) return correlate(out, padded_gradient, 1, transposed[0], weights);
    for (Index phase = 0; phase < 4; ++phase)
      correlate(phases + phase * (pixels + L), padded_gradient, 1, transposed[phase], weights);
    merge_phases(out, phases, pixels + L, out_width);
  }

  // Adds each tap's gradient to its vector in `sums`. The lanes are added up once, after the last image.
  void add_weight_gradient(T* sums, const T* padded, const T* padded_gradient) const {
    const Index count = taps.size();
    for (Index first = 0; first < count; first += TAP_BLOCK) {
      const T* from[TAP_BLOCK];
      for (int k = 0; k < TAP_BLOCK; ++k) from[k] = padded + taps[std::min(first + k, count - 1)].offset;
      Vector<T> block[TAP_BLOCK] = {};
      for (const Spot *spot = spots.data(), *end = spot + spot_count; spot < end; ++spot) {
        const Vector<T> gradient = load(padded_gradient + spot->padded);
        for (int k = 0; k < TAP_BLOCK; ++k) block[k] += gradient * load(from[k] + spot->padded);
      }
      for (int k = 0; k < TAP_BLOCK; ++k)
        if (first + k < count) store(sums + (first + k) * L, load(sums + (first + k) * L) + block[k]);
    }
  }

  void maximum(T* out, const T* padded) const {
    for (const Spot& spot : spots) {
      Vector<T> best = load(padded + spot.padded + taps[0].offset);
      auto invalid = best != best;
      for (const Tap& tap : taps) {
        const Vector<T> value = load(padded + spot.padded + tap.offset);
        best = value > best ? value : best;
        invalid |= value != value;
      }
      store(out + spot.packed, invalid ? Vector<T>{} + T(__builtin_nan("")) : best);
    }
  }

  // Gives each output's gradient to the first tap that holds the maximum, as PyTorch does. `pending` starts
  // as that gradient and is used up.
  void route_to_maximum(T* padded_sums, const T* padded, const T* best, T* pending) const {
    for (const Tap tap : taps)
      for (const Spot *spot = spots.data(), *end = spot + spot_count; spot < end; ++spot) {
        const Index here = spot->padded, there = here + tap.offset;
        const Vector<T> gradient = load(pending + here);
        const auto hit = load(padded + there) == load(best + here);
        store(padded_sums + there, load(padded_sums + there) + (hit ? gradient : Vector<T>{}));
        store(pending + here, hit ? Vector<T>{} : gradient);
      }
  }
};
