// One stage of an op at one size, and what its kernels are handed for each image.
#pragma once
#include "window.h"
#include "wiring.h"

enum Kind : Index { IDENTITY, CONVOLUTION, MAX_POOL, AVERAGE_POOL };

// Mirrored by `_StageSpec` in graph.py. See `KernelStage` in structure.py.
struct StageSpec {
  Kind kind;
  Index in_channels, filters, out_channels, fan_in, kernel, stride, dilation, rectified;
  Index source, source_channel;  // the state that its branch reads, and from which channel on
  Index chained;                 // it reads the stage before it instead, normalised
  Index filtered, multiplied, normalised, sink_count;
  double epsilon, momentum;
  const Index* gather;  // valid only while the stage is built
};

template <class Pointer> struct Weights { Pointer spatial, pointwise, scale, shift; };

// Mirrored by `TENSORS` in program.py. A pointer is null when the tensor is absent or its gradient unwanted.
struct StageTensors {
  Weights<const Real*> weights;
  Weights<Real*> gradients;
  Real *running_mean, *running_variance;
  Index* batches_tracked;  // null also when BN is to use the running statistics, and update nothing
};

struct Stage : StageSpec {
  Window window;
  Index pitch;  // of its result's planes, which are whole vectors
  std::vector<Links> reads, is_read_by;  // for each output of the filters, and for each input
  Wiring wiring, transposed_wiring;
  Index first_term = 0, first_channel = 0, result_offset = 0;  // its places in the graph

  Stage(const StageSpec& spec, Index height, Index width)
      : StageSpec(spec), window(height, width, kernel, stride, dilation), pitch(round_up(window.pixels, LANES)) {
    if (kind == IDENTITY || (kind == CONVOLUTION && !filtered)) return;
    reads.resize(filtered ? filters : in_channels), is_read_by.resize(in_channels);
    for (Index filter = 0; filter < Index(reads.size()) * fan_in; ++filter) {
      const Index input = filtered ? gather[filter] : filter, output = filter / fan_in;
      reads[output].push_back({input, filter});
      is_read_by[input].push_back({output, filter});
    }
    wiring = Wiring(reads, window, {window.forward}, window.phases * window.plane);
    transposed_wiring = Wiring(is_read_by, window, window.transposed, window.plane);
  }

  Index end_term() const { return first_term + sink_count; }
  // So that products are not too short. Wide ones gain more from length than they lose in the cache.
  Index images_at_once() const { return std::clamp<Index>((out_channels > 32 ? 512 : 256) / pitch, 1, 16); }
  // An image's multiply-adds, or comparisons, in the forward pass.
  Index work() const {
    const Index taps = kind != CONVOLUTION ? in_channels * window.area : filtered * filters * fan_in * window.area;
    return (taps + multiplied * filters * out_channels) * window.pixels;
  }
  Index result_size() const { return kind == IDENTITY ? 0 : out_channels * pitch; }  // for one image
};

// The images that a stage's kernels are given at once.
struct Input {
  Batch planes;
  Index images;
  const Affine* norm;  // the BN of the stage before, which is applied as the planes are read; or null
  Real floor;          // of the ReLU after it: 0, or minus infinity where there is none

  Affine affine(Index channel) const { return norm ? norm[channel] : Affine{}; }
};

struct Destination {
  Batch planes;
  bool adding;  // to what other stages have left there

  template <class Formula> INLINE void put(Index image, Index channel, Index pixels, Formula formula) const {
    if (adding) add(planes[image][channel], pixels, formula);
    else assign(planes[image][channel], pixels, formula);
  }
};

inline auto activation(Input input, Index channel) {
  return [norm = input.affine(channel), least = input.floor](auto x) {
    const auto value = norm(x), floor = decltype(value){} + least;
    return floor > value ? floor : value;  // which keeps NaN
  };
}

// Takes an input and its activation's gradient, and gives the gradient before the ReLU.
inline auto relu_gate(Input input, Index channel) {
  return [norm = input.affine(channel), floor = input.floor](Vector<> x, Vector<> gradient) {
    return norm(x) <= floor ? Vector<>{} : gradient;
  };
}

INLINE inline void back_through_relu(Destination to, Input input, Index image, Index c, const Real* gradient,
                                     Index pixels) {
  to.put(image, c, pixels, [=, x = input.planes[image][c], gate = relu_gate(input, c)](auto at) {
    return gate(at(x), at(gradient));
  });
}

// What a backward pass wants of a stage. The default is a forward pass.
struct Wanted {
  bool input = false;
  Real *spatial = nullptr, *pointwise = nullptr;  // this thread's own sums
};
