// What every pass over a graph shares: the caller's tensors, the threads, and each stage's BN.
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
  Real *output_gradient, *mix_gradient, *scratch;
  Index weight_gradient_step;  // from one thread's sums to the next's
  // Runs the module that makes a state: from its argument to it, or from its gradient to what it adds to the argument's.
  void (*module)(Index state, Real* from, Index from_step, Real* to, Index to_step);
  Index module_weights_wanted;
};

// Where the three kinds of state keep their values, or their gradients.
struct StateMemory {
  Real* const* inputs;
  Real *output, *inner;
  Index inner_step;  // from one image to the next
};

// A term with its indices looked up.
struct Route {
  const Term& term;
  const Stage& stage;
  Batch result, target;  // the latter has the term's channels only
  const Affine* norm;
  Real mixing;
  const Real* keep;

  Real kept(Index image) const { return keep ? keep[image] : 1; }
  Real factor(Index image) const { return mixing * kept(image); }

  Stream results() const { return {result, stage.out_channels, stage.window.pixels}; }
  Stream targets() const { return {target, stage.out_channels, stage.window.pixels}; }

  INLINE void deliver(Index image, Index c) const {
    const Affine line = norm[c].times(factor(image));
    Destination{target, term.adding}.put(image, c, stage.window.pixels, [=, y = result[image][c]](auto at) {
      return line(at(y));
    });
  }
};

class Pass {
 public:
  // `saved` holds each channel's BN and 1/deviation, and then for a whole batch the inner states and the results.
  static Index saved_size(const Graph& graph, Index images) {
    return round_up(graph.channels * (AFFINE_SIZE + 1), LINE) + images * (graph.inner_size + graph.results_size);
  }

  Pass(const Graph& graph, const Call& call)
      : graph(graph), call(call), parts(std::min(call.threads, call.images)),
        values{call.inputs, call.output, call.saved + saved_size(graph, 0), graph.inner_size} {}

 protected:
  static constexpr Index AFFINE_SIZE = sizeof(Affine) / sizeof(Real);
  const Graph& graph;
  const Call& call;
  const Index parts;
  const StateMemory values;

  // Each part is a fixed run of images, so that a result depends only on the number of threads.
  Index first_image(Index part) const { return part * call.images / parts; }

  template <class Body> void in_parallel(Body body) const {
    share_out(parts, call.threads, [&](Index part) { body(part, first_image(part), first_image(part + 1)); });
  }

  template <class Body> void for_each_image(Body body) const {
    in_parallel([&](Index, Index begin, Index end) {
      for (Index image = begin; image < end; ++image) body(image);
    });
  }

  // Every other stage goes backwards, and so begins with the images that are still in cache.
  Visits visits(const Stage& stage) const {
    const Index at_once = stage.images_at_once();
    return {at_once, at_once == 1 && (&stage - graph.stages.data()) % 2 ? -1 : 1};
  }

  // Calls `body(first, images)` for each of the visits.
  template <class Body> static void visit(Visits visits, Index begin, Index end, Upcoming& upcoming, Body body) {
    for (Index done = 0; done < end - begin; done += visits.at_once) {
      const Index first = visits.direction > 0 ? begin + done : end - 1 - done, remaining = end - begin - done;
      upcoming.start(first, remaining);
      body(first, std::min(visits.at_once, remaining));
    }
  }

  // Calls `body` with the stage's kernels, which own their scratch memory. An identity has none.
  template <class Body> void with_kernels(const Stage& stage, Index images, Wanted wanted, Body body) const {
    if (stage.kind == MAX_POOL) body(MaxPool(stage, wanted));
    else if (stage.kind == AVERAGE_POOL) body(AveragePool(stage, wanted));
    else if (!stage.filtered) body(Pointwise(stage, tensors(stage), images, wanted));
#ifdef __AVX512F__
    else if (RegisterFilters::suits(stage)) body(Separable<RegisterFilters>(stage, tensors(stage), images, wanted));
#endif
    else body(Separable<PaddedFilters>(stage, tensors(stage), images, wanted));
  }

  const StageTensors& tensors(const Stage& stage) const { return call.tensors[&stage - graph.stages.data()]; }
  static const Stage& previous(const Stage& stage) { return (&stage)[-1]; }

  Affine* norm(const Stage& stage) const { return reinterpret_cast<Affine*>(call.saved) + stage.first_channel; }
  Input input_of(const Stage& stage, Batch planes, Index images) const {
    return {planes, images, stage.chained ? norm(previous(stage)) : nullptr,
            stage.rectified ? Real(0) : -Real(INFINITY)};
  }
  Real* inverse_deviations(const Stage& stage) const {
    return call.saved + graph.channels * AFFINE_SIZE + stage.first_channel;
  }

  bool uses_batch_statistics(const Stage& stage) const {
    return stage.normalised && (!tensors(stage).running_mean || tensors(stage).batches_tracked);
  }

  void set_norm(const Stage& stage, Index c, double mean, double variance) const {
    const auto& weights = tensors(stage).weights;
    const Real inverse = inverse_deviations(stage)[c] = 1 / std::sqrt(variance + stage.epsilon);
    const Real scale = weights.scale ? weights.scale[c] : 1, shift = weights.shift ? weights.shift[c] : 0;
    norm(stage)[c] = {Real(mean), inverse * scale, shift};
  }

  // Of a stage that does not use the batch's statistics.
  void set_fixed_norm(const Stage& stage) const {
    for (Index c = 0; c < stage.out_channels; ++c)
      if (stage.normalised) set_norm(stage, c, tensors(stage).running_mean[c], tensors(stage).running_variance[c]);
      else norm(stage)[c] = Affine{};
  }

  Batch locate(const StateMemory& memory, Index number) const {
    const State& state = graph.states[number];
    if (number < graph.inputs) return {memory.inputs[number], state.size(), state.pixels()};
    if (state.output_channel < 0) return {memory.inner + state.offset, memory.inner_step, state.pixels()};
    return Batch{memory.output, graph.output_size, state.pixels()}.channels(state.output_channel);
  }

  Batch source_of(const Stage& stage, const StateMemory& memory) const {
    return locate(memory, stage.source).channels(stage.source_channel);
  }

  Batch saved_input(const Stage& stage) const {
    return stage.chained ? saved_result(previous(stage)) : source_of(stage, values);
  }

  // Before its BN.
  Batch saved_result(const Stage& stage) const {
    if (stage.kind == IDENTITY) return source_of(stage, values);
    return {values.inner + call.images * (graph.inner_size + stage.result_offset), stage.result_size(), stage.pitch};
  }

  Real mixing(const Term& term) const { return call.mix && term.weight >= 0 ? call.mix[term.weight] : 1; }

  Route route(const Term& term, Batch result, Batch state) const {
    const Stage& stage = graph.stages[term.stage];
    const Real* const keep = call.keep && term.keep >= 0 ? call.keep + term.keep * call.images : nullptr;
    const Batch target = state.channels(term.first_channel, term.channel_step);
    return {term, stage, result, target, norm(stage), mixing(term), keep};
  }

  // The routes of a bundle's terms, target by target. `state(number)` locates a target, or its gradient.
  using Routes = std::vector<std::vector<Route>>;
  template <class Locate> Routes routes(const Bundle& bundle, Locate state) const {
    Routes groups;
    for (const auto& group : bundle.terms_by_target) {
      groups.emplace_back();
      for (const Index i : group) {
        const Term& term = graph.terms[i];
        groups.back().push_back(route(term, saved_result(graph.stages[term.stage]), state(term.target)));
      }
    }
    return groups;
  }

  void call_module(Index number, Batch from, Batch to) const {
    call.module(number, from.data, from.image_step, to.data, to.image_step);
  }

  static void clear(const State& state, Image image) { std::memset(image.data, 0, state.size() * sizeof(Real)); }
};
