// The forward pass, stage by stage over the whole batch, as BN's statistics require. It saves every stage's result.
#pragma once
#include "pass.h"

class Forward : Pass {
  // Of one channel, over one part's images.
  struct Moments { double mean, squares; };

 public:
  using Pass::Pass;

  void run() const {
    prefer_huge_pages(call.saved, saved_size(graph, call.images));
    for (Index number = 0; number < Index(graph.states.size()); ++number)
      if (graph.states[number].cleared)
        for_each_image([&](Index image) { clear(graph.states[number], locate(values, number)[image]); });
    for (const Bundle& bundle : graph.bundles) {
      for (Index i = bundle.first_stage; i < bundle.end_stage; ++i) compute(graph.stages[i]);
      const Routes terms = routes(bundle, [&](Index number) { return locate(values, number); });
      for_each_image([&](Index image) {
        for_each_plane(terms, [&](const Route& route, Index c) INLINE { route.deliver(image, c); });
      });
    }
  }

 private:
  void compute(const Stage& stage) const {
    const bool measuring = uses_batch_statistics(stage);
    if (!measuring) set_fixed_norm(stage);
    if (stage.kind == IDENTITY) return;
    const Batch inputs = saved_input(stage), results = saved_result(stage);
    const Index channels = stage.out_channels, pixels = stage.window.pixels;
    std::vector<Moments> moments(parts * channels);
    in_parallel([&](Index part, Index begin, Index end) {
      // Sums are taken about the first image's mean, so that the variance does not cancel when the mean is large.
      std::vector<Real> pivots;
      PairSums sums(channels);
      with_kernels(stage, {}, [&](const auto& kernels) {
        for (Index image = begin; image < end; ++image) {
          const Upcoming next_input = {inputs[image + 1].data, stage.in_channels * inputs.pitch};
          kernels.forward(results[image], input_of(stage, inputs[image]), next_input);
          if (measuring && image == begin) pivots = means(results[image], channels, pixels);
          if (measuring) add_deviations(sums, results[image], pivots, pixels);
        }
      });
      if (!measuring) return;
      const auto totals = sums.totals();
      for (Index c = 0; c < channels; ++c) {
        const double shift = totals[c].plain / ((end - begin) * pixels);
        moments[part * channels + c] = {pivots[c] + shift, totals[c].product - shift * totals[c].plain};
      }
    });
    if (measuring) set_batch_norm(stage, moments);
  }

  NOINLINE static void add_deviations(PairSums& sums, Image image, const std::vector<Real>& pivots, Index pixels) {
    for (Index c = 0; c < Index(pivots.size()); ++c) {
      auto deviation = [y = image[c], pivot = pivots[c]](auto at) { return at(y) - pivot; };
      sums.add(c, pixels, 1, deviation, deviation);
    }
  }

  static std::vector<Real> means(Image image, Index channels, Index pixels) {
    std::vector<Real> values(channels, 0);
    PairSums sums(channels);
    add_deviations(sums, image, values, pixels);
    const auto totals = sums.totals();
    for (Index c = 0; c < channels; ++c) values[c] = totals[c].plain / pixels;
    return values;
  }

  void set_batch_norm(const Stage& stage, const std::vector<Moments>& moments) const {
    const StageTensors& own = tensors(stage);
    const double count = call.images * stage.window.pixels;
    std::vector<double> shares(parts);
    for (Index part = 0; part < parts; ++part)
      shares[part] = double(first_image(part + 1) - first_image(part)) / call.images;
    for (Index c = 0; c < stage.out_channels; ++c) {
      double mean = 0, variance = 0;
      for (Index part = 0; part < parts; ++part) mean += shares[part] * moments[part * stage.out_channels + c].mean;
      for (Index part = 0; part < parts; ++part) {
        const Moments& some = moments[part * stage.out_channels + c];
        variance += some.squares / count + shares[part] * (some.mean - mean) * (some.mean - mean);
      }
      variance = std::max(variance, 0.0);
      set_norm(stage, c, mean, variance);
      if (!own.batches_tracked || count < 2) continue;
      own.running_mean[c] += stage.momentum * (mean - own.running_mean[c]);
      own.running_variance[c] += stage.momentum * (variance * count / (count - 1) - own.running_variance[c]);
    }
    if (own.batches_tracked) ++*own.batches_tracked;
  }
};
