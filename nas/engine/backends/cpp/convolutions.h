// ReLU, filters and the pointwise product on one image. The backward pass recomputes all that lies between them.
#pragma once
#include "filters.h"
#include "products.h"
#include "register_filters.h"

inline Matrix pointwise_matrix(const Stage& stage, const StageTensors& tensors) {
  return {tensors.weights.pointwise, stage.out_channels, stage.filters, stage.filters};
}

// A stage without filters. It has many inputs, so it takes them in groups that stay in cache.
class Pointwise {
  static constexpr Index GROUP = 48;
  const Stage& stage;
  const Wanted wanted;
  const Matrix matrix;
  const Transposed transposed;
  const ScratchBatch group;  // its activations, or their gradients

  NOINLINE void activate(Input input, Index first, Index count) const {
    for (Index image = 0; image < input.images; ++image)
      for (Index c = first; c < first + count; ++c)
        assign(group[image][c - first], stage.window.pixels,
               [x = input.planes[image][c], f = activation(input, c)](auto at) { return f(at(x)); });
  }

 public:
  Pointwise(const Stage& stage, const StageTensors& tensors, Index images, Wanted wanted)
      : stage(stage), wanted(wanted), matrix(pointwise_matrix(stage, tensors)), transposed(matrix, wanted.input),
        group(GROUP, stage.window.pixels, images) {}

  NOINLINE void forward(Batch result, Input input, Upcoming& upcoming) const {
    for (Index first = 0; first < matrix.columns; first += GROUP) {
      const Index count = std::min(GROUP, matrix.columns - first);
      activate(input, first, count);
      for (Index image = 0; image < input.images; ++image)
        multiply(result[image], matrix.some_columns(first, count), group[image], stage.pitch, upcoming, first > 0);
    }
  }

  NOINLINE void backward(Destination to, Input input, Batch gradient, Upcoming& upcoming) const {
    const Index joined = input.images * stage.pitch;
    for (Index first = 0; first < matrix.columns; first += GROUP) {
      const Index count = std::min(GROUP, matrix.columns - first);
      if (wanted.input) {
        multiply(group[0], transposed.some_rows(first, count), gradient[0], joined, upcoming);
        for (Index image = 0; image < input.images; ++image)
          for (Index i = 0; i < count; ++i)
            back_through_relu(to, input, image, first + i, group[image][i], stage.window.pixels);
      }
      if (!wanted.pointwise) continue;
      activate(input, first, count);
      const Image sums = {wanted.pointwise + first, matrix.columns};
      add_dot_products(sums, gradient[0], matrix.rows, group[0], count, joined, upcoming);
    }
  }

  void finish() const {}
};

template <class Filters> class Separable {
  const Stage& stage;
  const Wanted wanted;
  const Filters filters;
  const Matrix matrix;
  const Transposed transposed;
  const ScratchBatch middle;  // between the filters and the product, if there is one: the values, or their gradients
  const Buffer filter_sums;

  bool needs_middle_gradient() const { return stage.multiplied && (wanted.input || wanted.spatial); }

 public:
  Separable(const Stage& stage, const StageTensors& tensors, Index images, Wanted wanted)
      : stage(stage), wanted(wanted), filters(stage, tensors.weights.spatial, wanted),
        matrix(pointwise_matrix(stage, tensors)), transposed(matrix, needs_middle_gradient()),
        middle(stage.multiplied ? stage.filters : 0, stage.window.pixels, images),
        filter_sums(wanted.spatial ? stage.filters * stage.fan_in * stage.window.area * filters.lanes() : 0, 0) {}

  NOINLINE void forward(Batch result, Input input, Upcoming& upcoming) const {
    for (Index image = 0; image < input.images; ++image) {
      filters.apply(stage.multiplied ? middle[0] : result[image], input, image, upcoming);
      if (stage.multiplied) multiply(result[image], matrix, middle[0], stage.pitch, upcoming);
    }
  }

  NOINLINE void backward(Destination to, Input input, Batch gradient, Upcoming& upcoming) const {
    const Index joined = input.images * stage.pitch;
    Real* const sums = wanted.spatial ? filter_sums.data : nullptr;
    if (needs_middle_gradient()) multiply(middle[0], transposed, gradient[0], joined, upcoming);
    for (Index image = 0; image < input.images; ++image) {
      const Image filtered_gradient = stage.multiplied ? middle[image] : gradient[image];
      if (wanted.input) filters.give_input_gradient(to, input, image, filtered_gradient, upcoming);
      if (wanted.spatial || wanted.pointwise)
        filters.revisit(sums, wanted.pointwise, input, image, filtered_gradient, upcoming);
    }
    if (wanted.pointwise)
      add_dot_products({wanted.pointwise, matrix.columns}, gradient[0], matrix.rows, middle[0], matrix.columns,
                       joined, upcoming);
  }

  // After the last image.
  void finish() const {
    const Index lanes = filters.lanes();
    const FirstLanes<> used(lanes);
    for (Index i = 0; i * lanes < filter_sums.size; ++i)
      wanted.spatial[i] = total(used.read(filter_sums.data + i * lanes));
  }
};
