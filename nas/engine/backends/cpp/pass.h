// What every pass over a graph shares: the caller's tensors, the threads, and the sums into states.
#pragma once
#include <cmath>

#include "convolutions.h"
#include "graph.h"
#include "pools.h"
#include "team.h"

// Mirrored by `_Call` in graph.py. Tensors are contiguous NCHW.
struct Call {
  Index images, threads;
  const StageTensors* tensors;
  Real* const* inputs;
  Real *output, *saved;
  const Real *mix, *keep;
  Real* const* input_gradients;  // each null if it is unwanted
  Real *output_gradient, *mix_gradient;
  Index weight_gradient_step;  // from one thread's sums to the next's
};

class Pass {
 public:
  // `saved` holds each channel's BN and 1/deviation, and then for a whole batch the inner states and the results.
  static Index saved_size(const Graph& graph, Index images) {
    return round_up(graph.norms * (sizeof(Affine) / sizeof(Real) + 1), LINE) +
           images * (graph.states_size + graph.results_size);
  }

  Pass(const Graph& graph, const Call& call) : graph(graph), call(call), parts(std::min(call.threads, call.images)) {}

 protected:
  const Graph& graph;
  const Call& call;
  const Index parts;

  // Each part is a fixed run of images, so that a result depends only on the number of threads.
  template <class Body> void in_parallel(Body body) const {
    share_out(parts, call.threads, [&](Index part) { body(part, first_image(part), first_image(part + 1)); });
  }

  Index first_image(Index part) const { return part * call.images / parts; }

  // Calls `body` with the stage's kernels, which own their scratch memory. An identity has none.
  template <class Body> void with_kernels(const Stage& stage, Wanted wanted, Body body) const {
    if (stage.kind == MAX_POOL) body(MaxPool(stage, tensors(stage), wanted));
    else if (stage.kind == AVERAGE_POOL) body(AveragePool(stage, tensors(stage), wanted));
    else if (stage.filtered) body(Separable(stage, tensors(stage), wanted));
    else body(Pointwise(stage, tensors(stage), wanted));
  }

  const StageTensors& tensors(const Stage& stage) const { return call.tensors[&stage - graph.stages.data()]; }
  static const Stage& previous(const Stage& stage) { return (&stage)[-1]; }

  Affine* norm(const Stage& stage) const { return reinterpret_cast<Affine*>(call.saved) + stage.first_norm; }
  const Affine* norm_before(const Stage& stage) const { return stage.chained ? norm(previous(stage)) : nullptr; }
  Real* inverse_deviations(const Stage& stage) const {
    return call.saved + graph.norms * sizeof(Affine) / sizeof(Real) + stage.first_norm;
  }

  // Sets the stage's BN, unless that needs the batch's statistics. Returns whether it did.
  bool set_fixed_norm(const Stage& stage) const {
    const StageTensors& own = tensors(stage);
    if (stage.normalised && !own.uses_running_statistics()) return false;
    for (Index c = 0; c < stage.out_channels; ++c)
      if (stage.normalised) set_norm(stage, c, own.running_mean[c], own.running_variance[c]);
      else norm(stage)[c] = Affine{};
    return true;
  }

  void set_norm(const Stage& stage, Index c, double mean, double variance) const {
    const auto& weights = tensors(stage).weights;
    const Real inverse = inverse_deviations(stage)[c] = 1 / std::sqrt(variance + stage.epsilon);
    norm(stage)[c] = {Real(mean), weights.scale ? inverse * weights.scale[c] : inverse,
                      weights.shift ? weights.shift[c] : 0};
  }

  // A state's values or gradients, given where the three kinds of state keep theirs.
  Batch locate(Index number, Real* const* inputs, Real* output, Real* inner, Index inner_images) const {
    const State& state = graph.states[number];
    if (number < graph.inputs) return {inputs[number], state.size(), state.pixels()};
    if (state.output_channel >= 0) return Batch{output, graph.output_size, state.pixels()}.channels(state.output_channel);
    return {inner + state.offset * inner_images, inner_images > 1 ? state.size() : 0, state.pixels()};
  }

  Batch saved_state(Index number) const {
    return locate(number, call.inputs, call.output, call.saved + saved_size(graph, 0), call.images);
  }

  Batch saved_input(const Stage& stage) const {
    return stage.chained ? saved_result(previous(stage)) : saved_state(stage.source).channels(stage.source_channel);
  }

  // Before its BN.
  Batch saved_result(const Stage& stage) const {
    if (stage.kind == IDENTITY) return saved_state(stage.source).channels(stage.source_channel);
    Real* const results = call.saved + saved_size(graph, 0) + call.images * graph.states_size;
    return {results + call.images * stage.result_offset, stage.result_size(), stage.pitch};
  }

  Real mixing(const Sink& sink) const { return call.mix && sink.weight >= 0 ? call.mix[sink.weight] : 1; }
  Real kept(const Sink& sink, Index image) const {
    return call.keep && sink.keep >= 0 ? call.keep[sink.keep * call.images + image] : 1;
  }

  // Makes one image of a state: the sum of its terms, each being `result(stage)` normalised and weighted.
  template <class Result> void gather(const State& state, Batch values, Index image, Result result) const {
    const Index pixels = state.pixels();
    bool started = false;
    auto start = [&](bool overwriting) {
      if (!overwriting) std::memset(values[image].data, 0, state.size() * sizeof(Real));
      started = true;
      return overwriting;
    };
    for (const Term term : state.terms) {
      const Stage& stage = graph.stages[term.stage];
      const Sink& sink = graph.sinks[term.sink];
      const Image from = result(stage), to = values.channels(sink.first_channel, sink.channel_step)[image];
      const Real factor = mixing(sink) * kept(sink, image);
      const Destination sum = {to, started || !start(stage.out_channels == state.channels)};
      const Affine* const affine = norm(stage);
      for (Index c = 0; c < stage.out_channels; ++c)
        sum.put(c, pixels, [y = from[c], line = affine[c].times(factor)](auto at) { return line(at(y)); });
    }
    if (!started) start(false);
  }
};
