// ReLU, filters and the pointwise product on one image. The backward pass recomputes all that lies between them.
#pragma once
#include "filters.h"
#include "products.h"
#include "stage.h"

inline auto activation(Input input, Index channel) {
  return [norm = input.affine(channel), least = input.floor](auto x) {
    const auto value = norm(x), floor = decltype(value){} + least;
    return floor > value ? floor : value;  // which keeps NaN
  };
}

INLINE inline void back_through_relu(Destination to, Input input, Index channel, const Real* gradient, Index pixels) {
  to.put(channel, pixels, [=, x = input.planes[channel], norm = input.affine(channel), floor = input.floor](auto at) {
    return norm(at(x)) <= floor ? Vector<>{} : at(gradient);
  });
}

inline Matrix pointwise_matrix(const Stage& stage, const StageTensors& tensors) {
  return {tensors.weights.pointwise, stage.out_channels, stage.filters, stage.filters, 1};
}

// A stage without filters. It has many inputs, so it takes them in groups that stay in cache.
class Pointwise {
  static constexpr Index GROUP = 48;
  const Matrix matrix;
  const Wanted wanted;
  const Index pixels;
  const ScratchImage active, active_gradient;

  void activate(Input input, Index first, Index count) const {
    for (Index c = first; c < first + count; ++c)
      assign(active[c - first], pixels, [x = input.planes[c], f = activation(input, c)](auto at) {
        return f(at(x));
      });
  }

 public:
  Pointwise(const Stage& stage, const StageTensors& tensors, Wanted wanted)
      : matrix(pointwise_matrix(stage, tensors)), wanted(wanted), pixels(stage.window.pixels), active(GROUP, pixels),
        active_gradient(wanted.input ? GROUP : 0, pixels) {}

  NOINLINE void forward(Image result, Input input, Upcoming) const {
    for (Index first = 0; first < matrix.columns; first += GROUP) {
      const Index count = std::min(GROUP, matrix.columns - first);
      activate(input, first, count);
      const Upcoming next_group = {input.planes[first + count], count * pixels};
      multiply(result, matrix.some_columns(first, count), active, pixels, next_group, first > 0);
    }
  }

  NOINLINE void backward(Destination to, Input input, Image gradient, const Real*) const {
    for (Index first = 0; first < matrix.columns; first += GROUP) {
      const Index count = std::min(GROUP, matrix.columns - first);
      if (wanted.input) {
        const Upcoming group = {input.planes[first], count * pixels};
        multiply(active_gradient, matrix.some_columns(first, count).transposed(), gradient, pixels, group);
        for (Index i = 0; i < count; ++i) back_through_relu(to, input, first + i, active_gradient[i], pixels);
      }
      if (!wanted.pointwise) continue;
      activate(input, first, count);
      add_dot_products(wanted.pointwise + first, matrix.columns, gradient, matrix.rows, active, count, pixels);
    }
  }

  void finish() const {}
};

class Separable {
  const Stage& stage;
  const Window& window;
  const Real* const filters;
  const Matrix matrix;
  const Wanted wanted;
  const PaddedImage padded, padded_gradient;
  const ScratchImage middle, middle_gradient;  // between the filters and the pointwise product, if there is one
  const Unfilter unfilter;
  const Buffer filter_sums;

  NOINLINE void activate(Input input, const Block& block) const {
    Index place = 0;
    for (const Index c : block.planes) window.pad_input(padded[place++], input.planes[c], 0, activation(input, c));
  }

  NOINLINE void add_weight_gradients(Input input, Image gradient, Image filtered_gradient) const {
    for (const Block& block : stage.wiring.blocks) {
      activate(input, block);
      if (wanted.pointwise) correlate(middle.from(block.first), padded, window, window.forward, block, filters);
      if (wanted.spatial)
        window.with_lanes([&](auto n) {
          add_filter_gradients<n>(filter_sums.data, padded, window, block, filtered_gradient.from(block.first));
        });
    }
    if (wanted.pointwise)
      add_dot_products(wanted.pointwise, matrix.columns, gradient, matrix.rows, middle, matrix.columns, window.pixels);
  }

  NOINLINE void give_input_gradient(Destination to, Input input, Image filtered_gradient, const Real* upcoming) const {
    for (const Block& block : stage.transposed_wiring.blocks) {
      Index place = 0;
      for (const Index m : block.planes) window.pad_output(padded_gradient[place++], filtered_gradient[m], 0, unchanged);
      const Image gradients = unfilter(block.size(), [&](Image out, const Footprint& footprint) {
        correlate(out, padded_gradient, window, footprint, block, filters, upcoming + block.first * stage.pitch);
      });
      for (Index i = 0; i < block.size(); ++i)
        back_through_relu(to, input, block.first + i, gradients[i], window.in_pixels);
    }
  }

 public:
  Separable(const Stage& stage, const StageTensors& tensors, Wanted wanted)
      : stage(stage), window(stage.window), filters(tensors.weights.spatial), matrix(pointwise_matrix(stage, tensors)),
        wanted(wanted), padded(window, stage.wiring.most_planes, window.phases),
        padded_gradient(window, wanted.input ? stage.transposed_wiring.most_planes : 0, 1),
        middle(stage.multiplied ? stage.filters : 0, window.pixels),
        middle_gradient(stage.multiplied && (wanted.input || wanted.spatial) ? stage.filters : 0, window.pixels),
        unfilter(window, wanted.input ? stage.transposed_wiring.most_outputs : 0),
        filter_sums(wanted.spatial ? stage.filters * stage.fan_in * window.area * window.lanes : 0, 0) {}

  NOINLINE void forward(Image result, Input input, Upcoming next_input) const {
    const Image filtered = stage.multiplied ? Image(middle) : result;
    for (const Block& block : stage.wiring.blocks) {
      activate(input, block);
      const Real* const upcoming = next_input.size && block.first < stage.out_channels ? result[block.first] : nullptr;
      correlate(filtered.from(block.first), padded, window, window.forward, block, filters, upcoming);
    }
    if (stage.multiplied) multiply(result, matrix, middle, window.pixels, next_input);
  }

  // `upcoming` is the start of about a result's worth of memory to prefetch.
  void backward(Destination to, Input input, Image gradient, const Real* upcoming) const {
    const Image filtered_gradient = stage.multiplied ? Image(middle_gradient) : gradient;
    if (stage.multiplied && (wanted.input || wanted.spatial))
      multiply(middle_gradient, matrix.transposed(), gradient, window.pixels);
    if (wanted.spatial || wanted.pointwise) add_weight_gradients(input, gradient, filtered_gradient);
    if (wanted.input) give_input_gradient(to, input, filtered_gradient, upcoming);
  }

  // After the last image.
  void finish() const {
    const FirstLanes<> used(window.lanes);
    for (Index i = 0; i * window.lanes < filter_sums.size; ++i)
      wanted.spatial[i] = total(used.read(filter_sums.data + i * window.lanes));
  }
};
