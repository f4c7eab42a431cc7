// The backward pass, bundle by bundle in reverse. BN's gradient needs two sums over the batch before it can begin.
#pragma once
#include "pass.h"

class Backward : Pass {
  // Σg and Σg·(result - mean), where g is the gradient of a normalised result: for each part, term and channel.
  using Totals = std::vector<std::vector<PairSums::Totals>>;

  Real *const inner_gradients, *const output_gradients;
  Real* const carried;  // the gradients of a bundle's pools, or of its chain's first stage
  const StateMemory gradients, given;
  std::vector<char> state_wanted, result_wanted;  // whether any wanted gradient needs theirs
  Totals term_totals, chain_totals;

 public:
  // The caller allocates it, so that running out of memory is an error that the run can report.
  static Index scratch_size(const Graph& graph, Index images) {
    return round_up(images * graph.inner_size, LINE) + round_up(images * graph.output_size, LINE) +
           images * graph.largest_bundle + LINE;
  }

  Backward(const Graph& graph, const Call& call)
      : Pass(graph, call), inner_gradients(call.scratch),
        output_gradients(inner_gradients + round_up(call.images * graph.inner_size, LINE)),
        carried(output_gradients + round_up(call.images * graph.output_size, LINE)),
        gradients{call.input_gradients, output_gradients, inner_gradients, graph.inner_size},
        given{nullptr, call.output_gradient, nullptr, 0}, state_wanted(graph.states.size()),
        result_wanted(graph.stages.size()), term_totals(parts), chain_totals(parts) {
    for (Index number = 0; number < graph.inputs; ++number) state_wanted[number] = !!call.input_gradients[number];
    for (Index i = 0; i < Index(graph.stages.size()); ++i) {
      const Stage& stage = graph.stages[i];
      const auto& weights = tensors(stage).gradients;
      result_wanted[i] = input_wanted(i) || weights.spatial || weights.pointwise || weights.scale || weights.shift;
      for (Index k = stage.first_term; k < stage.end_term(); ++k)
        state_wanted[graph.terms[k].target] |= result_wanted[i] || mixing_wanted(graph.terms[k]);
    }
  }

  void run() {
    auto bundle = graph.bundles.rbegin();
    for (Index number = graph.states.size(); number--;) {
      const bool is_read = bundle != graph.bundles.rend() && bundle->source == number;
      if (state_wanted[number] && !(is_read && overwrites(graph.stages[bundle->first_stage]))) start_gradient(number);
      for (; bundle != graph.bundles.rend() && bundle->source == number; ++bundle) run(*bundle);
    }
  }

 private:
  bool mixing_wanted(const Term& term) const { return call.mix_gradient && term.weight >= 0; }
  bool input_wanted(Index i) const {
    return graph.stages[i].chained ? result_wanted[i - 1] : state_wanted[graph.stages[i].source];
  }

  // Whether the stage alone gives the gradient of all that it reads from, which then needs no clearing.
  bool overwrites(const Stage& stage) const {
    const State& source = graph.states[stage.source];
    const bool alone = source.readers == 1 && source.output_channel < 0 && stage.in_channels == source.channels;
    return stage.chained || (alone && stage.kind != IDENTITY);
  }

  // A node that nothing reads has just the gradient that the caller gave.
  static bool is_final(const State& state) { return state.output_channel >= 0 && !state.readers; }
  Batch state_gradient(Index number) const { return locate(is_final(graph.states[number]) ? given : gradients, number); }

  Batch carried_gradient(const Bundle& bundle, const Stage& stage) const {
    const Index offset = stage.result_offset - graph.stages[bundle.first_stage].result_offset;
    return {carried + call.images * offset, stage.result_size(), stage.pitch};
  }

  void start_gradient(Index number) const {
    const State& state = graph.states[number];
    if (is_final(state)) return;
    for_each_image([&](Index image) {
      const Image to = state_gradient(number)[image];
      if (state.output_channel < 0) clear(state, to);
      else std::memcpy(to.data, locate(given, number)[image].data, state.size() * sizeof(Real));
    });
  }

  void run(const Bundle& bundle) {
    const Routes outlets = routes(bundle, [&](Index number) { return state_gradient(number); });
    in_parallel([&](Index part, Index begin, Index end) { term_totals[part] = collect(bundle, outlets, begin, end); });
    for (Index i = bundle.end_stage; i-- > bundle.first_stage;) {
      const Stage& stage = graph.stages[i];
      const std::vector<Affine> corrections = apply_totals(bundle, i);
      if (stage.kind == IDENTITY || !(stage.kind == CONVOLUTION ? result_wanted[i] : input_wanted(i))) continue;
      const bool direct = stage.kind == CONVOLUTION && stage.sink_count;  // and then it has one sink
      propagate(bundle, i, direct ? outlets[0][0] : carried_route(bundle, i), corrections);
    }
  }

  Route carried_route(const Bundle& bundle, Index i) const {
    static const Term whole = {};
    const Stage& stage = graph.stages[i];
    return {whole, stage, saved_result(stage), carried_gradient(bundle, stage), norm(stage), 1, nullptr};
  }

  INLINE static void add_sums(PairSums& sums, Index slot, const Route& route, Index image, Index c) {
    auto gradient = [g = route.target[image][c]](auto at) { return at(g); };
    auto centred = [y = route.result[image][c], mean = route.norm[c].centre](auto at) { return at(y) - mean; };
    sums.add(slot, route.stage.window.pixels, route.kept(image), gradient, centred);
  }

  // Reads the targets' gradients once. It takes each term's sums, and adds up the terms of each pool and identity.
  NOINLINE Totals::value_type collect(const Bundle& bundle, const Routes& outlets, Index begin, Index end) const {
    const Index channels = outlets[0][0].stage.out_channels;
    PairSums sums((bundle.end_term - bundle.first_term) * channels);
    std::vector<Batch> collected;
    for (Index i = bundle.first_stage; i < bundle.end_stage; ++i) {
      const Stage& stage = graph.stages[i];
      collected.push_back(stage.kind == IDENTITY ? source_of(stage, gradients) : carried_gradient(bundle, stage));
    }
    for (Index image = begin; image < end; ++image)
      for_each_plane(outlets, [&](const Route& route, Index c) INLINE {
        const Index term = &route.term - graph.terms.data();
        const bool wanted = result_wanted[route.term.stage];
        if (mixing_wanted(route.term) || (wanted && route.stage.normalised))
          add_sums(sums, (term - bundle.first_term) * channels + c, route, image, c);
        if (!wanted || route.stage.kind == CONVOLUTION) return;
        const bool adding = route.stage.kind == IDENTITY || term != route.stage.first_term;
        const Destination to = {collected[route.term.stage - bundle.first_stage][image], adding};
        to.put(c, route.stage.window.pixels, [g = route.target[image][c], factor = route.factor(image)](auto at) {
          return factor * at(g);
        });
      });
    return sums.totals();
  }

  static PairSums::Totals over_parts(const Totals& totals, Index slot) {
    PairSums::Totals sum;
    for (const auto& part : totals) sum.plain += part[slot].plain, sum.product += part[slot].product;
    return sum;
  }

  // Writes the gradients of the mixing weights and of BN's parameters. Returns the part of the result's gradient
  // that flows through the batch's mean and variance, which is affine in the result.
  std::vector<Affine> apply_totals(const Bundle& bundle, Index i) const {
    const Stage& stage = graph.stages[i];
    const auto& wanted = tensors(stage).gradients;
    std::vector<Affine> corrections(stage.out_channels, {0, 0, 0});
    for (Index c = 0; c < stage.out_channels; ++c) {
      const Affine line = norm(stage)[c];
      auto [plain, centred] = !stage.sink_count && result_wanted[i] ? over_parts(chain_totals, c) : PairSums::Totals{};
      for (Index k = stage.first_term; k < stage.end_term(); ++k) {
        const Term& term = graph.terms[k];
        const auto sum = over_parts(term_totals, (k - bundle.first_term) * stage.out_channels + c);
        if (mixing_wanted(term)) call.mix_gradient[term.weight] += line.offset * sum.plain + line.gain * sum.product;
        plain += mixing(term) * sum.plain, centred += mixing(term) * sum.product;
      }
      if (!stage.normalised) continue;
      const double inverse = inverse_deviations(stage)[c];
      if (wanted.scale) wanted.scale[c] = centred * inverse;
      if (wanted.shift) wanted.shift[c] = plain;
      const double factor = -double(line.gain) / (call.images * stage.window.pixels);
      if (uses_batch_statistics(stage))
        corrections[c] = {line.centre, Real(factor * inverse * inverse * centred), Real(factor * plain)};
    }
    return corrections;
  }

  NOINLINE static void back_through_norm(Image out, const Route& outlet, const Affine* corrections, Index image) {
    const Image result = outlet.result[image], gradient = outlet.target[image];
    const Index pixels = outlet.stage.window.pixels;
    const Real factor = outlet.factor(image);
    for (Index c = 0; c < outlet.stage.out_channels; ++c) {
      const Real *const y = result[c], *const g = gradient[c], gain = factor * outlet.norm[c].gain;
      assign(out[c], pixels, [=, correction = corrections[c]](auto at) { return correction(at(y)) + gain * at(g); });
    }
  }

  // From the gradient of a stage's normalised result to those of its weights and its input.
  void propagate(const Bundle& bundle, Index i, const Route& outlet, const std::vector<Affine>& corrections) {
    const Stage& stage = graph.stages[i];
    const Route before = carried_route(bundle, stage.chained ? i - 1 : i);
    const Batch inputs = saved_input(stage), to = stage.chained ? before.target : source_of(stage, gradients);
    const Batch upcoming = saved_result(i ? previous(stage) : stage);
    // The sums of the stage before are taken here, while its result is in cache.
    const Index measured = stage.chained && input_wanted(i) ? stage.in_channels : 0;
    in_parallel([&](Index part, Index begin, Index end) {
      auto own_sums = [&](Real* first) { return first ? first + part * call.weight_gradient_step : nullptr; };
      const auto& weights = tensors(stage).gradients;
      const Wanted wanted = {input_wanted(i), own_sums(weights.spatial), own_sums(weights.pointwise)};
      const ScratchImage gradient(stage.out_channels, stage.window.pixels);
      PairSums sums(measured);
      with_kernels(stage, wanted, [&](const auto& kernels) {
        for (Index image = begin; image < end; ++image) {
          back_through_norm(gradient, outlet, corrections.data(), image);
          const Input input = input_of(stage, inputs[image]);
          kernels.backward({to[image], !overwrites(stage)}, input, gradient, upcoming[image + 1].data);
          for (Index c = 0; c < measured; ++c) add_sums(sums, c, before, image, c);
        }
        kernels.finish();
      });
      chain_totals[part] = sums.totals();
    });
  }
};
