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
    prefer_huge_pages(call.output, call.images * graph.output_size);
    for (Index number = 0; number < Index(graph.states.size()); ++number)
      if (graph.states[number].cleared)
        for_each_image([&](Index image) { clear(graph.states[number], locate(values, number)[image]); });
    Routes waiting;  // terms that the next stage delivers as it goes, so that its arithmetic hides their traffic
    for (const Bundle& bundle : graph.bundles) {
      if (const Index argument = graph.states[bundle.source].argument; argument >= 0) {
        deliver(std::exchange(waiting, {}));
        call_module(bundle.source, locate(values, argument), locate(values, bundle.source));
      }
      for (Index i = bundle.first_stage; i < bundle.end_stage; ++i) {
        const Stage& stage = graph.stages[i];
        if (!uses_batch_statistics(stage)) set_fixed_norm(stage);
        if (stage.kind != IDENTITY) compute(stage, std::exchange(waiting, {}));
      }
      deliver(std::exchange(waiting, routes(bundle, [&](Index number) { return locate(values, number); })));
    }
    deliver(waiting);
  }

 private:
  NOINLINE static void deliver(const Routes& terms, Index image) {
    for (const auto& group : terms)  // in the order of the targets' memory
      for (Index c = 0; c < group[0].stage.out_channels; ++c)
        for (const Route& route : group) route.deliver(image, c);
  }

  void deliver(const Routes& terms) const {
    if (!terms.empty()) for_each_image([&](Index image) { deliver(terms, image); });
  }

  void compute(const Stage& stage, const Routes& waiting) const {
    const bool measuring = uses_batch_statistics(stage);
    const Batch inputs = saved_input(stage), results = saved_result(stage);
    const Index channels = stage.out_channels, pixels = stage.window.pixels, step = stage.images_at_once();
    std::vector<Stream> streams;
    for (const auto& group : waiting)
      for (const Route& route : group) streams.insert(streams.end(), {route.results(), route.targets()});
    streams.insert(streams.end(), {{inputs, stage.in_channels, stage.window.in_pixels}, {results, channels, pixels}});
    std::vector<Moments> moments(parts * channels);
    in_parallel([&](Index part, Index begin, Index end) {
      // Sums are taken about the first image's mean, so that the variance does not cancel when the mean is large.
      std::vector<Real> pivots;
      PairSums sums(channels);
      Upcoming upcoming(streams, visits(stage), stage.work());
      with_kernels(stage, step, {}, [&](const auto& kernels) {
        visit(visits(stage), begin, end, upcoming, [&](Index first, Index images) {
          for (Index image = first; image < first + images; ++image) deliver(waiting, image);
          kernels.forward(results.from(first), input_of(stage, inputs.from(first), images), upcoming);
          if (measuring && pivots.empty()) pivots = means(results[first], channels, pixels);
          for (Index image = first; measuring && image < first + images; ++image)
            add_deviations(sums, results[image], pivots, pixels);
        });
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
