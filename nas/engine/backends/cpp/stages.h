// What each kind of stage does to one image, before its BN. An image's work stays in cache from the ReLU
// to the pointwise product, and the backward pass recomputes all that lies between them.
#pragma once
#include <limits>

#include "window.h"

enum Kind : Index { IDENTITY, CONVOLUTION, MAX_POOL, AVERAGE_POOL };

// Mirrored by `STAGE` in program.py. A pointer is null when the tensor is absent or its gradient unwanted.
template <class T> struct Stage {
  Kind kind;
  Index in_channels, mid_channels, out_channels, fan_in, kernel, stride, dilation, height, width;
  Index source_channel;  // where it starts to read the source; -1 reads the stage before, normalised
  Index first_sink, sink_count;
  Index uses_running;   // BN takes its running statistics, and updates nothing
  const Index* gather;  // the fan_in input channels of each spatial filter
  T *result, *moments;  // before BN; and each channel's mean, then 1/deviation (null without BN)
  T *running_mean, *running_variance;
  Index* batches_tracked;
  double epsilon, momentum;
  const T *spatial, *pointwise, *scale, *shift;
  T *spatial_gradient, *pointwise_gradient, *scale_gradient, *shift_gradient;
};

// Each channel's x -> gain·(x - centre) + offset.
template <class T> struct Affine {
  std::vector<T> centre, gain, offset;
  explicit Affine(Index channels) : centre(channels, 0), gain(channels, 1), offset(channels, 0) {}
};

template <class T> class Worker {
  static constexpr Index L = LANES<T>;
  const Stage<T>& stage;
  const Window<T>& window;
  const Affine<T>& before;  // the BN of the stage before, applied as the input is read
  const Index in_pixels, pixels, length, pitch;
  Buffer<T> padded, active, middle, outputs;
  Buffer<T> middle_gradient, padded_gradient, input_gradient, phases, tap_sums;
  std::vector<T> ones;
  Buffer<T> shares;  // of an average: 1 / the pixels under each window

 public:
  std::vector<T> pointwise_sums;

  Worker(const Stage<T>& stage, const Window<T>& window, const Affine<T>& before, bool backward)
      : stage(stage), window(window), before(before), in_pixels(stage.height * stage.width),
        pixels(window.pixels), length(round_up(pixels, 2 * L)),
        pitch(((length / (2 * L) + 1) | 1) * 2 * L),  // an odd number of cache lines, against aliasing
        padded(stage.fan_in * window.padded_size()), active(stage.fan_in * (in_pixels + L)),
        middle(stage.mid_channels * pitch), outputs(stage.out_channels * pitch),
        middle_gradient(backward * stage.mid_channels * pitch),
        padded_gradient(backward * (2 * window.plane + window.padded_size())),
        input_gradient(backward * (in_pixels + L)), phases(backward * 4 * (pixels + L)),
        tap_sums(stage.spatial_gradient ? stage.mid_channels * stage.fan_in * window.area * L : 0),
        ones(window.area, 1), shares(stage.kind == AVERAGE_POOL ? pitch : 0),
        pointwise_sums(stage.pointwise_gradient ? stage.out_channels * stage.mid_channels : 0) {
    if (stage.kind == MAX_POOL) std::fill_n(padded.data, window.padded_size(), LOWEST);
    if (stage.kind == AVERAGE_POOL) {
      std::fill_n(active.data, in_pixels, 1);
      window.pad_input(padded.data, active.data);
      window.correlate(shares.data, padded.data, 1, window.runs, ones.data());
      for (Index i = 0; i < pixels; ++i) shares.data[i] = 1 / shares.data[i];
    }
  }

  void forward(T* result, const T* input) {
    if (stage.kind == CONVOLUTION) return convolve(result, input);
    T* const pooled = outputs.data;
    for (Index c = 0; c < stage.out_channels; ++c) {
      pad_unchanged(input + c * in_pixels);
      if (stage.kind == MAX_POOL) {
        window.maximum(pooled, padded.data);
        std::copy_n(pooled, pixels, result + c * pixels);
      } else {
        window.correlate(pooled, padded.data, 1, window.runs, ones.data());
        assign(result + c * pixels, pixels, [a = pooled, b = shares.data](auto at) { return at(a) * at(b); });
      }
    }
  }

  // Where the caller puts the result's gradient before calling backward.
  T* result_gradient(Index channel) { return outputs.data + channel * pitch; }

  // Adds the input's gradient to `sums`, and the weights' to this worker's own.
  void backward(T* sums, const T* input, const T* result) {
    if (stage.kind == CONVOLUTION) return convolve_backward(sums, input);
    for (Index c = 0; c < stage.out_channels; ++c) {
      const T* gradient = result_gradient(c);
      if (stage.kind != IDENTITY) {
        unpool(result_gradient(c), input + c * in_pixels, result + c * pixels);
        gradient = input_gradient.data;
      }
      T* const sum = sums + c * in_pixels;
      assign(sum, in_pixels, [=](auto at) { return at(sum) + at(gradient); });
    }
  }

  T spatial_sum(Index weight) const { return total<T>(load(tap_sums.data + weight * L)); }

 private:
  static constexpr T LOWEST = -std::numeric_limits<T>::infinity();

  void pad_unchanged(const T* channel) {
    std::copy_n(channel, in_pixels, active.data);  // for the slack that padding reads
    window.pad_input(padded.data, active.data, stage.kind == MAX_POOL ? LOWEST : 0);
  }

  void unpool(T* gradient, const T* input, const T* result) {
    T* const pending = padded_gradient.data;
    if (stage.kind == AVERAGE_POOL) {
      assign(gradient, pixels, [=, share = shares.data](auto at) { return at(gradient) * at(share); });
      window.pad_output(pending, gradient);
      return window.correlate_transposed(input_gradient.data, pending, ones.data(), phases.data);
    }
    T *const best = pending + window.plane, *const routed = best + window.plane;
    window.pad_output(pending, gradient);
    std::copy_n(result, pixels, phases.data);
    window.pad_output(best, phases.data);
    pad_unchanged(input);
    std::fill_n(routed, window.padded_size(), 0);
    window.route_to_maximum(routed, padded.data, best, pending);
    window.merge_phases(input_gradient.data, routed + window.origin, window.plane, window.pitch);
  }

  void activate(T* out, const T* input, Index c) const {
    const T* x = input + c * in_pixels;
    const T centre = before.centre[c], gain = before.gain[c], offset = before.offset[c];
    assign(out, in_pixels, [=](auto at) {
      const auto value = gain * (at(x) - centre) + offset;
      return value < 0 ? decltype(value){} : value;
    });
  }

  // Brings in the input channels of spatial filter m, unless the filter before it read the same.
  void fetch(const T* input, Index m, bool pad) {
    const Index* channels = stage.gather + m * stage.fan_in;
    for (Index i = 0; i < stage.fan_in; ++i) {
      if (m > 0 && channels[i] == channels[i - stage.fan_in]) continue;
      T* const activated = active.data + i * (in_pixels + L);
      activate(activated, input, channels[i]);
      if (pad) window.pad_input(padded.data + i * window.padded_size(), activated);
    }
  }

  const T* filter(Index m, Index i = 0) const { return stage.spatial + (m * stage.fan_in + i) * window.area; }

  void convolve(T* result, const T* input) {
    for (Index m = 0; m < stage.mid_channels; ++m) {
      if (!stage.spatial) {
        activate(middle.data + m * pitch, input, m);
        continue;
      }
      fetch(input, m, true);
      window.correlate(middle.data + m * pitch, padded.data, stage.fan_in, window.runs, filter(m));
    }
    const bool direct = length == pixels;
    multiply(direct ? result : outputs.data, direct ? pixels : pitch, stage.out_channels, stage.pointwise,
             stage.mid_channels, 1, middle.data, pitch, stage.mid_channels, length);
    if (direct) return;
    for (Index c = 0; c < stage.out_channels; ++c) std::copy_n(outputs.data + c * pitch, pixels, result + c * pixels);
  }

  void add_through_relu(T* sum, const T* gradient, const T* activated) const {
    assign(sum, in_pixels, [=](auto at) { return at(activated) > 0 ? at(sum) + at(gradient) : at(sum); });
  }

  void convolve_backward(T* sums, const T* input) {
    multiply(middle_gradient.data, pitch, stage.mid_channels, stage.pointwise, 1, stage.mid_channels,
             outputs.data, pitch, stage.out_channels, length);
    for (Index m = 0; m < stage.mid_channels; ++m) {
      T *const value = middle.data + m * pitch, *const gradient = middle_gradient.data + m * pitch;
      if (!stage.spatial) {
        activate(value, input, m);
        add_through_relu(sums + m * in_pixels, gradient, value);
        continue;
      }
      fetch(input, m, stage.spatial_gradient || stage.pointwise_gradient);
      if (stage.pointwise_gradient) window.correlate(value, padded.data, stage.fan_in, window.runs, filter(m));
      window.pad_output(padded_gradient.data, gradient);
      for (Index i = 0; i < stage.fan_in; ++i) {
        const Index entry = m * stage.fan_in + i;
        if (stage.spatial_gradient)
          window.add_weight_gradient(tap_sums.data + entry * window.area * L,
                                     padded.data + i * window.padded_size(), padded_gradient.data);
        window.correlate_transposed(input_gradient.data, padded_gradient.data, filter(m, i), phases.data);
        add_through_relu(sums + stage.gather[entry] * in_pixels, input_gradient.data,
                         active.data + i * (in_pixels + L));
      }
    }
    // Past `pixels` the result's gradient is zero, so what spilt into `middle` there does not count.
    if (stage.pointwise_gradient)
      add_dot_products(pointwise_sums.data(), outputs.data, stage.out_channels, middle.data, stage.mid_channels,
                       pitch, length);
  }
};
