// The forward pass when no BN needs the batch and no gradient will follow: each image goes through the whole graph
// while it is in cache, and nothing is saved.
#pragma once
#include "pass.h"

class Inference : Pass {
 public:
  using Pass::Pass;

  void run() const {
    for (const Stage& stage : graph.stages) set_fixed_norm(stage);
    in_parallel([&](Index, Index begin, Index end) {
      const Buffer inner(graph.states_size), scratch(graph.largest_result);
      for (Index image = begin; image < end; ++image)
        for (Index number = graph.inputs; number < Index(graph.states.size()); ++number)
          gather(graph.states[number], state(number, inner), image,
                 [&](const Stage& stage) { return compute(stage, image, inner, scratch); });
    });
  }

 private:
  Batch state(Index number, const Buffer& inner) const {
    return locate(number, call.inputs, call.output, inner.data, 1);
  }

  // Runs a chain up to `stage`. Only a separable stage follows another, and it reads all its input before it writes.
  Image compute(const Stage& stage, Index image, const Buffer& inner, const Buffer& scratch) const {
    const Image input = stage.chained ? compute(previous(stage), image, inner, scratch)
                                      : state(stage.source, inner).channels(stage.source_channel)[image];
    if (stage.kind == IDENTITY) return input;
    const Image result = {scratch.data, stage.pitch};
    with_kernels(stage, {}, [&](const auto& kernels) { kernels.forward(result, {input, norm_before(stage)}, {}); });
    return result;
  }
};
