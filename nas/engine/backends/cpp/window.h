// A sliding window over one channel of one image.
//
// The input is first copied into zero-padded planes, one for each (row, column) phase of the stride. Every
// tap of the window is then a fixed offset into them, whatever the size, stride and dilation.
#pragma once
#include "vectors.h"

template <class T> struct Window {
  static constexpr Index L = LANES<T>;
  static constexpr int ROWS = 8, LONGEST_RUN = 7;  // sums and weights that fit in the registers together

  // Taps below one another, `gap` rows apart. Neighbouring output rows share what a run loads.
  struct Run { Index offset, length, gap, first_weight, weight_step; };

  const Index height, width, stride, out_height, out_width, pixels, area;
  Index pitch, origin, plane;  // of a padded plane: row length, place of pixel (0, 0), and size
  std::vector<Index> taps;     // their offsets, in row-major order
  std::vector<Run> runs;
  std::vector<std::vector<Run>> transposed;  // for each phase, the runs that read it, reversed
  Vector<T> inside = {};  // positive in the lanes of a row's last vector that lie inside the row

  Window(Index height, Index width, Index size, Index stride, Index dilation)
      : height(height), width(width), stride(stride), out_height((height + stride - 1) / stride),
        out_width((width + stride - 1) / stride), pixels(out_height * out_width), area(size * size),
        transposed(stride * stride) {
    const Index padding = (size - 1) / 2 * dilation, halo = (padding + stride - 1) / stride;
    pitch = round_up(out_width + halo, L);  // one row's right padding is the next row's left
    origin = halo * pitch + round_up(halo, L);
    plane = 2 * origin + round_up(out_height, ROWS) * pitch;
    auto place = [&](Index tap) { return tap * dilation - padding + halo * stride; };
    auto phase = [&](Index y, Index x) { return place(y) % stride * stride + place(x) % stride; };
    auto shift = [&](Index y, Index x) { return (place(y) / stride - halo) * pitch + place(x) / stride - halo; };
    for (Index tap = 0; tap < area; ++tap)
      taps.push_back(phase(tap / size, tap % size) * plane + shift(tap / size, tap % size));

    const Index skip = dilation % stride ? stride : 1;  // to the next tap down that has the same phase
    const Index gap = skip * dilation / stride, longest = gap <= 2 ? LONGEST_RUN : 1;
    for (Index x = 0; x < size; ++x)
      for (Index top = 0; top < skip; ++top)
        for (Index y = top; y < size; y += skip * longest) {
          const Index length = std::min((size - y + skip - 1) / skip, longest), last = y + (length - 1) * skip;
          runs.push_back({taps[y * size + x], length, gap, y * size + x, skip * size});
          transposed[phase(y, x)].push_back({-shift(last, x), length, gap, last * size + x, -skip * size});
        }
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
  NOINLINE void correlate(T* out, const T* padded, Index inputs, const std::vector<Run>& used, const T* weights) const {
    const Index step = pitch, row_length = out_width, rows = out_height;
    for (Index y = 0; y < rows; y += ROWS)
      for (Index x = (row_length - 1) / L * L; x >= 0; x -= L) {
        Vector<T> sums[ROWS] = {};
        for (Index input = 0; input < inputs; ++input)
          for (const Run& run : used) {
            const T* from = padded + input * padded_size() + origin + y * step + x + run.offset;
            const T* kernel = weights + input * area + run.first_weight;
            with_shape(run, [&](auto shape) INLINE {
              constexpr int length = decltype(shape)::length, gap = decltype(shape)::gap;
              Vector<T> weight[length];
              UNROLL for (int k = 0; k < length; ++k) weight[k] = kernel[k * run.weight_step] - Vector<T>{};
              UNROLL for (int row = 0; row < ROWS + (length - 1) * gap; ++row, from += step) {
                const Vector<T> value = in_register(load(from));
                UNROLL for (int k = 0; k < length; ++k)
                  if (row >= k * gap && row - k * gap < ROWS) sums[row - k * gap] += weight[k] * value;
              }
            });
          }
        UNROLL for (int row = 0; row < ROWS; ++row)
          if (y + row < rows) store(out + (y + row) * row_length + x, sums[row]);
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
  NOINLINE void add_weight_gradient(T* sums, const T* padded, const T* padded_gradient) const {
    const Index step = pitch;
    for (Index y = 0; y < out_height; y += ROWS)
      for (Index x = 0; x < out_width; x += L) {
        const Index corner = origin + y * step + x;
        Vector<T> gradient[ROWS];  // zero outside the image
        UNROLL for (int row = 0; row < ROWS; ++row) gradient[row] = load(padded_gradient + corner + row * step);
        for (const Run run : runs)
          with_shape(run, [&](auto shape) INLINE {
            constexpr int length = decltype(shape)::length, gap = decltype(shape)::gap;
            const T* from = padded + corner + run.offset;
            T* to = sums + run.first_weight * L;
            Vector<T> sum[length] = {};
            UNROLL for (int row = 0; row < ROWS + (length - 1) * gap; ++row, from += step) {
              const Vector<T> value = in_register(load(from));
              UNROLL for (int k = 0; k < length; ++k)
                if (row >= k * gap && row - k * gap < ROWS) sum[k] += gradient[row - k * gap] * value;
            }
            UNROLL for (int k = 0; k < length; ++k, to += run.weight_step * L) store(to, load(to) + sum[k]);
          });
      }
  }

  void maximum(T* out, const T* padded) const {
    for (Index y = 0; y < out_height; ++y)
      for (Index x = 0; x < out_width; x += L) {
        const T* from = padded + origin + y * pitch + x;
        Vector<T> best = load(from + taps[0]);
        auto invalid = best != best;
        for (const Index tap : taps) {
          const Vector<T> value = load(from + tap);
          best = value > best ? value : best;
          invalid |= value != value;
        }
        store(out + y * out_width + x, invalid ? Vector<T>{} + T(__builtin_nan("")) : best);
      }
  }

  // Gives each output's gradient to the first tap that holds the maximum, as PyTorch does. `pending` starts
  // as that gradient and is used up.
  void route_to_maximum(T* padded_sums, const T* padded, const T* best, T* pending) const {
    const Index end = origin + out_height * pitch;
    for (const Index tap : taps)
      for (Index here = origin; here < end; here += L) {
        const Vector<T> gradient = load(pending + here);
        const auto hit = load(padded + here + tap) == load(best + here);
        store(padded_sums + here + tap, load(padded_sums + here + tap) + (hit ? gradient : Vector<T>{}));
        store(pending + here, hit ? Vector<T>{} : gradient);
      }
  }

 private:
  template <int LENGTH, int GAP> struct Shape { static constexpr int length = LENGTH, gap = GAP; };

  // Calls `body` with the run's shape as a type, so that its loops unroll into registers.
  template <int LENGTH = LONGEST_RUN, class Body> INLINE static inline void with_shape(const Run& run, Body body) {
    if constexpr (LENGTH == 1) body(Shape<1, 1>{});
    else if (run.length < LENGTH) with_shape<LENGTH - 1>(run, body);
    else if (run.gap == 1) body(Shape<LENGTH, 1>{});
    else body(Shape<LENGTH, 2>{});
  }
};
