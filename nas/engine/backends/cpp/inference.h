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
      const Buffer inner(graph.inner_size), scratch(graph.largest_bundle);
      const StateMemory memory = {call.inputs, call.output, inner.data, 0};
      for (Index image = begin; image < end; ++image)
        for (Index number = graph.inputs; number < Index(graph.states.size()); ++number)
          make_state(number, image, memory, scratch);
    });
  }

 private:
  void make_state(Index number, Index image, const StateMemory& memory, const Buffer& scratch) const {
    const State& state = graph.states[number];
    if (state.cleared) clear(state, locate(memory, number)[image]);
    for (const Index i : state.terms) {
      const Stage& stage = graph.stages[graph.terms[i].stage];
      const Route way = route(graph.terms[i], compute(stage, image, memory, scratch), locate(memory, number));
      for (Index c = 0; c < stage.out_channels; ++c) way.deliver(image, c);
    }
  }

  // Runs a chain up to `stage`. Each stage's result follows that of the one before in `scratch`.
  Batch compute(const Stage& stage, Index image, const StateMemory& memory, const Buffer& scratch) const {
    const Batch input = stage.chained ? compute(previous(stage), image, memory, scratch) : source_of(stage, memory);
    if (stage.kind == IDENTITY) return input;
    const Batch result = {stage.chained ? input.data + previous(stage).result_size() : scratch.data, 0, stage.pitch};
    with_kernels(stage, 1, {}, [&](const auto& kernels) {
      Upcoming nothing;
      kernels.forward(result, input_of(stage, input.from(image), 1), nothing);
    });
    return result;
  }
};
