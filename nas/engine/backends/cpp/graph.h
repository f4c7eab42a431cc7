// A cell's states and stages at one size of input, and where their values lie. It serves any number of images.
#pragma once
#include "stage.h"

// Mirrors `Sink` in plan.py.
struct Sink {
  Index target, first_channel, channel_step;
  Index weight;  // its place in `mix`, or -1
  Index keep;    // its row of per-image factors in `keep`, or -1
};

// Mirrored by `_StateSpec` in graph.py.
struct StateSpec {
  Index channels, height, width;
  Index output_channel;  // where it lies in the output, or -1
};

struct Term { Index stage, sink; };

struct State : StateSpec {
  Index offset = 0;                      // among the states that are neither input nor output
  Index first_stage = 0, end_stage = 0;  // those of the branches that leave it
  std::vector<Term> terms;               // which add up to it

  explicit State(const StateSpec& spec) : StateSpec(spec) {}
  Index pixels() const { return height * width; }
  Index size() const { return channels * pixels(); }
};

struct Graph {
  Index inputs;  // the first states, which the caller gives
  std::vector<State> states;
  std::vector<Stage> stages;  // source by source, and each chain in order
  std::vector<Sink> sinks;
  Index norms = 0;  // channels of all the stages
  Index output_size = 0, states_size = 0, results_size = 0, largest_result = 0;  // for one image

  Graph(Index inputs, const StateSpec* state_specs, Index state_count, const StageSpec* stage_specs, Index stage_count,
        const Sink* all_sinks)
      : inputs(inputs) {
    for (Index i = 0; i < state_count; ++i) add_state(state_specs[i]);
    for (Index i = 0; i < stage_count; ++i) add_stage(stage_specs[i], all_sinks);
  }

 private:
  void add_state(const StateSpec& spec) {
    State& state = states.emplace_back(spec);
    state.offset = states_size;
    if (state.output_channel >= 0) output_size += state.size();
    else if (Index(states.size()) > inputs) states_size += round_up(state.size(), LINE);
  }

  void add_stage(const StageSpec& spec, const Sink* all_sinks) {
    const Index number = stages.size();
    State& source = states[spec.source];
    if (!source.end_stage) source.first_stage = number;
    source.end_stage = number + 1;
    const Index height = spec.chained ? stages.back().window.out_height : source.height;
    const Index width = spec.chained ? stages.back().window.out_width : source.width;
    Stage& stage = stages.emplace_back(spec, height, width);
    stage.first_sink = sinks.size(), stage.first_norm = norms, stage.result_offset = results_size;
    norms += stage.out_channels;
    results_size += stage.result_size();
    largest_result = std::max(largest_result, stage.result_size());
    for (Index sink = stage.first_sink; sink < stage.first_sink + stage.sink_count; ++sink) {
      sinks.push_back(all_sinks[sink]);
      states[sinks.back().target].terms.push_back({number, sink});
    }
  }
};
