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
  const Bundle* collected = nullptr;  // whose sums `term_totals` already holds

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
      if (const Index argument = graph.states[stage.source].argument; argument >= 0)
        state_wanted[stage.source] = state_wanted[argument] || call.module_weights_wanted;
      result_wanted[i] = input_wanted(i) || weights.spatial || weights.pointwise || weights.scale || weights.shift;
      for (Index k = stage.first_term; k < stage.end_term(); ++k)
        state_wanted[graph.terms[k].target] |= result_wanted[i] || mixing_wanted(graph.terms[k]);
    }
  }

  void run() {
    prefer_huge_pages(call.scratch, scratch_size(graph, call.images));
    Index started = graph.states.size();  // the gradients of the states from this one on
    for (Index i = graph.bundles.size(); i--;) {
      const Bundle &bundle = graph.bundles[i], *const next = i ? &graph.bundles[i - 1] : nullptr;
      while (started > std::min(bundle.source, next ? next->source + 1 : 0)) start_gradient(--started);
      run(bundle, next);
      if (const Index argument = graph.states[bundle.source].argument; argument >= 0) {
        while (started > argument) start_gradient(--started);
        auto if_wanted = [&](Index number) { return state_wanted[number] ? state_gradient(number) : Batch{}; };
        call_module(bundle.source, if_wanted(bundle.source), if_wanted(argument));
      }
    }
    while (started) start_gradient(--started);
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
  Batch state_gradient(Index number) const {
    return locate(is_final(graph.states[number]) ? given : gradients, number);
  }

  Batch carried_gradient(const Bundle& bundle, const Stage& stage) const {
    const Index offset = stage.result_offset - graph.stages[bundle.first_stage].result_offset;
    return {carried + call.images * offset, stage.result_size(), stage.pitch};
  }

  void start_gradient(Index number) const {
    const State& state = graph.states[number];
    auto is_overwriting = [&](const Stage& stage) {
      return stage.source == number && !stage.chained && overwrites(stage);
    };
    if (!state_wanted[number] || is_final(state)) return;
    if (std::any_of(graph.stages.begin(), graph.stages.end(), is_overwriting)) return;
    for_each_image([&](Index image) {
      const Image to = state_gradient(number)[image];
      if (state.output_channel < 0) clear(state, to);
      else std::memcpy(to.data, locate(given, number)[image].data, state.size() * sizeof(Real));
    });
  }

  Routes outlets_of(const Bundle& bundle) const {
    return routes(bundle, [&](Index number) { return state_gradient(number); });
  }

  bool sums_wanted(const Route& route) const {
    return mixing_wanted(route.term) || (result_wanted[route.term.stage] && route.stage.normalised);
  }

  void run(const Bundle& bundle, const Bundle* next) {
    const Routes outlets = outlets_of(bundle);
    if (collected != &bundle)
      in_parallel([&](Index part, Index begin, Index end) {
        term_totals[part] = collect(bundle, outlets, begin, end);
      });
    for (Index i = bundle.end_stage; i-- > bundle.first_stage;) {
      const Stage& stage = graph.stages[i];
      const std::vector<Affine> corrections = apply_totals(bundle, i);
      if (stage.kind == IDENTITY || !(stage.kind == CONVOLUTION ? result_wanted[i] : input_wanted(i))) continue;
      const bool direct = stage.kind == CONVOLUTION && stage.sink_count;  // and then it has one sink
      const Route outlet = direct ? outlets[0][0] : carried_route(bundle, i);
      // The next convolution's sums are taken on the way, while this stage's arithmetic hides their traffic.
      if (stage.chained) {
        const Route before = carried_route(bundle, i - 1);
        chain_totals = propagate(i, outlet, corrections, before.target, input_wanted(i) ? &before : nullptr);
      } else if (i == bundle.first_stage && next && graph.stages[next->first_stage].kind == CONVOLUTION) {
        const Route following = outlets_of(*next)[0][0];
        collected = sums_wanted(following) ? next : nullptr;
        term_totals = propagate(i, outlet, corrections, source_of(stage, gradients), collected ? &following : nullptr);
      } else {
        propagate(i, outlet, corrections, source_of(stage, gradients), nullptr);
      }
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
    std::vector<const Route*> routes(bundle.end_term - bundle.first_term);  // stage by stage, for each to stay in cache
    for (const auto& group : outlets)
      for (const Route& route : group) routes[&route.term - &graph.terms[bundle.first_term]] = &route;
    std::vector<Destination> totals;  // without planes, if the term adds to none
    for (const Route* route : routes) {
      const Stage& stage = route->stage;
      if (!result_wanted[route->term.stage] || stage.kind == CONVOLUTION) totals.push_back({});
      else if (stage.kind == IDENTITY) totals.push_back({source_of(stage, gradients), true});
      else totals.push_back({carried_gradient(bundle, stage), &route->term != &graph.terms[stage.first_term]});
    }
    for (Index image = begin; image < end; ++image)
      for (Index c = 0; c < channels; ++c)
        for (Index i = 0; i < Index(routes.size()); ++i) {
          const Route& route = *routes[i];
          if (sums_wanted(route)) add_sums(sums, i * channels + c, route, image, c);
          if (!totals[i].planes.data) continue;
          auto term = [g = route.target[image][c], factor = route.factor(image)](auto at) { return factor * at(g); };
          totals[i].put(image, c, route.stage.window.pixels, term);
        }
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

  NOINLINE static void add_image_sums(PairSums& sums, const Route& route, Index image) {
    for (Index c = 0; c < route.stage.out_channels; ++c) add_sums(sums, c, route, image, c);
  }

  // From the gradient of a stage's normalised result to those of its weights and its input, which goes `to` there.
  // Returns the sums of the route `measured`, if there is one.
  Totals propagate(Index i, const Route& outlet, const std::vector<Affine>& corrections, Batch to,
                   const Route* measured) const {
    const Stage& stage = graph.stages[i];
    const auto& weights = tensors(stage).gradients;
    const Batch inputs = saved_input(stage);
    const Index step = stage.images_at_once();
    const Index work = stage.work() * (input_wanted(i) + (weights.spatial || weights.pointwise));
    std::vector<Stream> streams = {outlet.results(), outlet.targets()};
    if (stage.kind != AVERAGE_POOL) streams.push_back({inputs, stage.in_channels, stage.window.in_pixels});
    if (input_wanted(i)) streams.push_back({to, stage.in_channels, stage.window.in_pixels});
    if (measured) streams.insert(streams.end(), {measured->results(), measured->targets()});
    Totals totals(parts);
    in_parallel([&](Index part, Index begin, Index end) {
      auto own_sums = [&](Real* first) { return first ? first + part * call.weight_gradient_step : nullptr; };
      const Wanted wanted = {input_wanted(i), own_sums(weights.spatial), own_sums(weights.pointwise)};
      const ScratchBatch gradient(stage.out_channels, stage.window.pixels, step);
      PairSums sums(measured ? measured->stage.out_channels : 0);
      Upcoming upcoming(streams, visits(stage), work);
      with_kernels(stage, step, wanted, [&](const auto& kernels) {
        visit(visits(stage), begin, end, upcoming, [&](Index first, Index images) {
          for (Index k = 0; k < images; ++k) back_through_norm(gradient[k], outlet, corrections.data(), first + k);
          const Input input = input_of(stage, inputs.from(first), images);
          kernels.backward({to.from(first), !overwrites(stage)}, input, gradient, upcoming);
          for (Index k = 0; measured && k < images; ++k) add_image_sums(sums, *measured, first + k);
        });
        kernels.finish();
      });
      totals[part] = sums.totals();
    });
    return totals;
  }
};
