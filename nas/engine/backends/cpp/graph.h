// A cell's states and stages at one size of input, and where their values lie. It serves any number of images.
#pragma once
#include "stage.h"

// Mirrors `Sink` in plan.py.
struct Sink {
  Index target, first_channel = 0, channel_step = 1;
  Index weight = -1;  // its place in `mix`
  Index keep = -1;    // its row of per-image factors in `keep`
};

// A stage's normalised result, on its way through one of its sinks.
struct Term : Sink {
  Index stage;
  bool adding = true;  // the first term to reach some channels overwrites them instead
};

// Mirrored by `_StateSpec` in graph.py.
struct StateSpec {
  Index channels, height, width;
  Index output_channel;  // where it lies in the output, or -1
  Index argument;        // the earlier state of which a module in Python makes it, or -1. One identity reads it
};

struct State : StateSpec {
  Index offset = 0;          // among the inner states, which are neither input nor output
  Index readers = 0;         // branches that leave it
  std::vector<Index> terms;  // which add up to it
  bool cleared = false;      // before its terms arrive, as they do not overwrite it all

  explicit State(const StateSpec& spec) : StateSpec(spec) {}
  Index pixels() const { return height * width; }
  Index size() const { return channels * pixels(); }
};

// One chain of convolutions, or all the pools and identities that leave a state. These have little arithmetic, so
// what counts is that they visit each target together.
struct Bundle {
  Index source, first_stage, end_stage, first_term, end_term;
  std::vector<std::vector<Index>> terms_by_target;
};

struct Graph {
  Index inputs;  // the first states, which the caller gives
  std::vector<State> states;
  std::vector<Stage> stages;  // source by source, and each chain in order
  std::vector<Term> terms;
  std::vector<Bundle> bundles;
  Index channels = 0;                                                             // of all the stages
  Index output_size = 0, inner_size = 0, results_size = 0, largest_bundle = 0;  // for one image

  Graph(Index inputs, const StateSpec* state_specs, Index state_count, const StageSpec* stage_specs, Index stage_count,
        const Sink* sinks)
      : inputs(inputs) {
    for (Index i = 0; i < state_count; ++i) add_state(state_specs[i]);
    for (Index i = 0; i < stage_count; ++i) add_stage(stage_specs[i], sinks), bundle_last_stage();
    for (Index i = inputs; i < state_count; ++i) choose_overwriting(states[i]);
  }

 private:
  void add_state(const StateSpec& spec) {
    State& state = states.emplace_back(spec);
    state.offset = inner_size;
    if (state.argument >= 0) ++states[state.argument].readers;
    if (state.output_channel >= 0) output_size += state.size();
    else if (Index(states.size()) > inputs) inner_size += round_up(state.size(), LINE);
  }

  void add_stage(const StageSpec& spec, const Sink* sinks) {
    State& source = states[spec.source];
    source.readers += !spec.chained;
    const Index height = spec.chained ? stages.back().window.out_height : source.height;
    const Index width = spec.chained ? stages.back().window.out_width : source.width;
    Stage& stage = stages.emplace_back(spec, height, width);
    stage.first_term = terms.size(), stage.first_channel = channels, stage.result_offset = results_size;
    channels += stage.out_channels;
    results_size += stage.result_size();
    for (Index i = stage.first_term; i < stage.end_term(); ++i) {
      terms.push_back({sinks[i], Index(stages.size()) - 1});
      states[sinks[i].target].terms.push_back(i);
    }
  }

  void bundle_last_stage() {
    const Index number = stages.size() - 1;
    const Stage& stage = stages[number];
    auto is_light = [&](const Stage& other) { return other.kind != CONVOLUTION && other.source == stage.source; };
    if (!stage.chained && !(number && is_light(stage) && is_light(stages[number - 1])))
      bundles.push_back({stage.source, number, 0, stage.first_term, 0, {}});
    Bundle& bundle = bundles.back();
    bundle.end_stage = number + 1, bundle.end_term = stage.end_term();
    largest_bundle = std::max(largest_bundle, results_size - stages[bundle.first_stage].result_offset);
    auto& groups = bundle.terms_by_target;
    for (Index i = stage.first_term; i < stage.end_term(); ++i) {
      auto same_target = [&](const std::vector<Index>& group) { return terms[group[0]].target == terms[i].target; };
      const auto group = std::find_if(groups.begin(), groups.end(), same_target);
      (group == groups.end() ? groups.emplace_back() : *group).push_back(i);
    }
  }

  // A state's sinks all have one channel step, so any two reach either the same channels or different ones.
  void choose_overwriting(State& state) {
    std::vector<char> reached(state.channels);
    Index covered = 0;
    for (const Index i : state.terms) {
      terms[i].adding = std::exchange(reached[terms[i].first_channel], true);
      if (!terms[i].adding) covered += stages[terms[i].stage].out_channels;
    }
    state.cleared = state.argument < 0 && covered < state.channels;
  }
};
