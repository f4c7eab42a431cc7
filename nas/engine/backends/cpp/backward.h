// The backward pass, stage by stage in reverse. BN's gradient needs two sums over the batch before it can begin.
#pragma once
#include "pass.h"

class Backward : Pass {
  // One of the gradients that add up to that of a stage's normalised result.
  struct Outlet {
    Batch gradient;
    Sink sink;
  };
  using Outlets = std::vector<Outlet>;
  using Totals = std::vector<PairSums::Totals>;  // Σg and Σg·(result - mean), for each channel and then each outlet

  const Buffer inner_gradients, output_gradients;  // of the states
  const Buffer chain_gradient;                     // passed from the second stage of a chain to the first
  std::vector<char> state_wanted, result_wanted;   // whether any wanted gradient needs theirs
  std::vector<Totals> totals;                      // each part's, for the stage whose turn is next

 public:
  Backward(const Graph& graph, const Call& call)
      : Pass(graph, call), inner_gradients(call.images * graph.states_size),
        output_gradients(call.images * graph.output_size), chain_gradient(call.images * graph.largest_result),
        state_wanted(graph.states.size()), result_wanted(graph.stages.size()), totals(parts) {
    for (Index number = 0; number < graph.inputs; ++number) state_wanted[number] = !!call.input_gradients[number];
    for (Index i = 0; i < Index(graph.stages.size()); ++i) {
      const Stage& stage = graph.stages[i];
      const auto& weights = tensors(stage).gradients;
      result_wanted[i] = input_wanted(i) || weights.spatial || weights.pointwise || weights.scale || weights.shift;
      for (Index k = 0; k < stage.sink_count; ++k) {
        const Sink& sink = graph.sinks[stage.first_sink + k];
        state_wanted[sink.target] |= result_wanted[i] || mixing_wanted(sink);
      }
    }
  }

  void run() {
    for (Index number = graph.states.size(); number--;) {
      const State& state = graph.states[number];
      if (state_wanted[number]) start_gradient(number);
      for (Index i = state.end_stage; i-- > state.first_stage;) run(i);
    }
  }

 private:
  bool mixing_wanted(const Sink& sink) const { return call.mix_gradient && sink.weight >= 0; }
  bool input_wanted(Index i) const {
    return graph.stages[i].chained ? result_wanted[i - 1] : state_wanted[graph.stages[i].source];
  }

  // A state that nothing reads has just the gradient that the caller gave.
  static bool is_final(const State& state) { return state.output_channel >= 0 && !state.end_stage; }

  // One stage then writes the whole of the state's gradient, which need not be cleared first.
  bool has_one_reader(const State& state) const {
    if (state.output_channel >= 0 || !state.end_stage) return false;
    const Stage& first = graph.stages[state.first_stage];
    for (Index i = state.first_stage + 1; i < state.end_stage; ++i)
      if (!graph.stages[i].chained) return false;
    return first.kind != IDENTITY && first.in_channels == state.channels;
  }

  Batch given_gradient(Index number) const { return locate(number, nullptr, call.output_gradient, nullptr, 0); }

  Batch state_gradient(Index number) const {
    if (is_final(graph.states[number])) return given_gradient(number);
    return locate(number, call.input_gradients, output_gradients.data, inner_gradients.data, call.images);
  }

  void start_gradient(Index number) const {
    const State& state = graph.states[number];
    if (is_final(state) || has_one_reader(state)) return;
    in_parallel([&](Index, Index begin, Index end) {
      for (Index image = begin; image < end; ++image) {
        Real* const to = state_gradient(number)[image].data;
        if (state.output_channel < 0) std::memset(to, 0, state.size() * sizeof(Real));
        else std::memcpy(to, given_gradient(number)[image].data, state.size() * sizeof(Real));
      }
    });
  }

  Outlets outlets_of(const Stage& stage) const {
    if (!stage.sink_count) return {{{chain_gradient.data, stage.result_size(), stage.pitch}, {0, 0, 1, -1, -1}}};
    Outlets outlets;
    for (Index k = 0; k < stage.sink_count; ++k) {
      const Sink& sink = graph.sinks[stage.first_sink + k];
      outlets.push_back({state_gradient(sink.target).channels(sink.first_channel, sink.channel_step), sink});
    }
    return outlets;
  }

  void run(Index i) {
    const Stage& stage = graph.stages[i];
    const Outlets outlets = outlets_of(stage);
    std::vector<Affine> corrections(stage.out_channels, {0, 0, 0});
    if ((result_wanted[i] && stage.normalised) || mixing_wanted(outlets[0].sink)) {
      if (stage.sink_count) measure(stage, outlets);  // otherwise the next stage of its chain has done so
      apply_totals(stage, outlets, corrections);
    }
    if (!result_wanted[i]) return;
    if (stage.kind == IDENTITY) pass_on(stage, outlets);
    else propagate(i, outlets, corrections);
  }

  NOINLINE void add_sums(PairSums& sums, const Stage& stage, const Outlets& outlets, Index image) const {
    const Image result = saved_result(stage)[image];
    Index slot = 0;
    for (Index c = 0; c < stage.out_channels; ++c)
      for (const Outlet& outlet : outlets)
        sums.add(slot++, stage.window.pixels, kept(outlet.sink, image),
                 [g = outlet.gradient[image][c]](auto at) { return at(g); },
                 [y = result[c], mean = norm(stage)[c].centre](auto at) { return at(y) - mean; });
  }

  void measure(const Stage& stage, const Outlets& outlets) {
    in_parallel([&](Index part, Index begin, Index end) {
      PairSums sums(stage.out_channels * outlets.size());
      for (Index image = begin; image < end; ++image) add_sums(sums, stage, outlets, image);
      totals[part] = sums.totals();
    });
  }

  // Writes the gradients of the mixing weights and of BN's parameters. A correction is the part of the result's
  // gradient that flows through the batch's mean and variance, which is affine in the result.
  void apply_totals(const Stage& stage, const Outlets& outlets, std::vector<Affine>& corrections) const {
    const StageTensors& own = tensors(stage);
    const double count = call.images * stage.window.pixels;
    Index slot = 0;
    for (Index c = 0; c < stage.out_channels; ++c) {
      const Affine line = norm(stage)[c];
      double plain = 0, centred = 0;
      for (const Outlet& outlet : outlets) {
        PairSums::Totals sum;
        for (const Totals& part : totals) sum.plain += part[slot].plain, sum.product += part[slot].product;
        if (mixing_wanted(outlet.sink))
          call.mix_gradient[outlet.sink.weight] += line.offset * sum.plain + line.gain * sum.product;
        plain += mixing(outlet.sink) * sum.plain, centred += mixing(outlet.sink) * sum.product;
        ++slot;
      }
      if (!stage.normalised) continue;
      const double inverse = inverse_deviations(stage)[c];
      if (own.gradients.scale) own.gradients.scale[c] = centred * inverse;
      if (own.gradients.shift) own.gradients.shift[c] = plain;
      if (own.uses_running_statistics()) continue;
      const double factor = -line.gain / count;
      corrections[c] = {line.centre, Real(factor * inverse * inverse * centred), Real(factor * plain)};
    }
  }

  void pass_on(const Stage& identity, const Outlets& outlets) const {
    const Batch sums = state_gradient(identity.source).channels(identity.source_channel);
    in_parallel([&](Index, Index begin, Index end) {
      for (Index image = begin; image < end; ++image)
        for (const Outlet& outlet : outlets) {
          const Real factor = mixing(outlet.sink) * kept(outlet.sink, image);
          for (Index c = 0; c < identity.out_channels; ++c)
            add(sums[image][c], identity.window.pixels,
                [=, g = outlet.gradient[image][c]](auto at) { return factor * at(g); });
        }
    });
  }

  NOINLINE void back_through_norm(Image out, const Stage& stage, const Outlets& outlets,
                                  const std::vector<Affine>& corrections, Index image) const {
    const Image result = saved_result(stage)[image];
    const Affine* const lines = norm(stage);
    const Index pixels = stage.window.pixels;
    for (const Outlet& outlet : outlets) {
      const Image gradient = outlet.gradient[image];
      const Real factor = mixing(outlet.sink) * kept(outlet.sink, image);
      for (Index c = 0; c < stage.out_channels; ++c) {
        auto direct = [g = gradient[c], gain = factor * lines[c].gain](auto at) { return gain * at(g); };
        if (&outlet != outlets.data()) add(out[c], pixels, direct);
        else assign(out[c], pixels, [=, y = result[c], line = corrections[c]](auto at) { return line(at(y)) + direct(at); });
      }
    }
  }

  // From the result's gradient to those of the weights and of the input.
  void propagate(Index i, const Outlets& outlets, const std::vector<Affine>& corrections) {
    const Stage& stage = graph.stages[i];
    const bool measuring = stage.chained && input_wanted(i);  // for the stage before, while its result is in cache
    const Outlets outlets_before = stage.chained ? outlets_of(previous(stage)) : Outlets{};
    const Batch inputs = saved_input(stage), upcoming = saved_result(i ? previous(stage) : stage);
    const Batch to = stage.chained ? outlets_before[0].gradient
                                   : state_gradient(stage.source).channels(stage.source_channel);
    const bool adding = !stage.chained && !has_one_reader(graph.states[stage.source]);
    in_parallel([&](Index part, Index begin, Index end) {
      auto own_sums = [&](Real* first) { return first ? first + part * call.weight_gradient_step : nullptr; };
      const auto& weights = tensors(stage).gradients;
      const Wanted wanted = {input_wanted(i), own_sums(weights.spatial), own_sums(weights.pointwise)};
      const ScratchImage gradient(stage.out_channels, stage.window.pixels);
      PairSums sums(measuring ? stage.in_channels : 0);
      with_kernels(stage, wanted, [&](const auto& kernels) {
        for (Index image = begin; image < end; ++image) {
          back_through_norm(gradient, stage, outlets, corrections, image);
          kernels.backward({to[image], adding}, {inputs[image], norm_before(stage)}, gradient, upcoming[image + 1].data);
          if (measuring) add_sums(sums, previous(stage), outlets_before, image);
        }
        kernels.finish();
      });
      totals[part] = sums.totals();
    });
  }
};
