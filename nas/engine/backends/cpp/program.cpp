// Runs all the stages that leave one source over a batch: BN, mixing and the sums into the target nodes.
// Tensors are NCHW. Each thread takes a fixed run of images, so the result depends only on the thread count.
#include <cmath>
#include <memory>

#include "stages.h"
#include "team.h"

// Where a stage's normalised result is added. Mirrors `Sink` in plan.py.
struct Sink {
  Index target, first_channel, channel_step;
  Index weight;  // its place in `mix`, or -1
  Index keep;    // its row of per-image factors in `keep`, or -1
};

template <class T> struct Target {
  T* data;  // the node going forward, its gradient going backward
  Index image_step;
};

// Mirrored by `_Call` in program.py.
template <class T> struct Program {
  Index images, source_step, threads, stage_count;
  const Stage<T>* stages;
  const Sink* sinks;
  const Target<T>* targets;
  const T *source, *mix, *keep;
  T *source_gradient, *mix_gradient;
  T* inner_gradient;  // passed from the second stage of a chain to the first
};

namespace {

// A sink with its indices looked up.
template <class T> struct Outlet {
  T* data;
  Index image_step, channel_step;
  T weight;
  const T* keep;
  T* weight_gradient;

  T* plane(Index image, Index channel) const { return data + image * image_step + channel * channel_step; }
  T kept(Index image) const { return keep ? keep[image] : 1; }
};

template <class T> Affine<T> normalisation(const Stage<T>& stage) {
  Affine<T> affine(stage.out_channels);
  for (Index c = 0; stage.moments && c < stage.out_channels; ++c) {
    affine.centre[c] = stage.moments[c];
    affine.gain[c] = stage.moments[stage.out_channels + c] * (stage.scale ? stage.scale[c] : 1);
    affine.offset[c] = stage.shift ? stage.shift[c] : 0;
  }
  return affine;
}

template <class T> class Pass {
  const Program<T>& program;
  const Stage<T>& stage;
  const Window<T> window;
  const bool chained;
  const Index channels, pixels, in_pixels, input_step, parts;
  const Affine<T> before;
  std::vector<Outlet<T>> outlets;

 public:
  Pass(const Program<T>& program, const Stage<T>& stage)
      : program(program), stage(stage),
        window(stage.height, stage.width, stage.kernel, stage.stride, stage.dilation),
        chained(stage.source_channel < 0), channels(stage.out_channels), pixels(window.pixels),
        in_pixels(stage.height * stage.width),
        input_step(chained ? stage.in_channels * in_pixels : program.source_step),
        parts(std::min(program.threads, program.images)),
        before(chained ? normalisation((&stage)[-1]) : Affine<T>(stage.in_channels)) {
    for (Index i = 0; i < stage.sink_count; ++i) {
      const Sink& sink = program.sinks[stage.first_sink + i];
      const Target<T>& target = program.targets[sink.target];
      const bool mixed = sink.weight >= 0;
      outlets.push_back({target.data + sink.first_channel * pixels, target.image_step, sink.channel_step * pixels,
                         mixed ? program.mix[sink.weight] : 1,
                         program.keep && sink.keep >= 0 ? program.keep + sink.keep * program.images : nullptr,
                         mixed && program.mix_gradient ? program.mix_gradient + sink.weight : nullptr});
    }
  }

  void forward() {
    if (stage.kind != IDENTITY) compute();
    if (outlets.empty()) return;
    const Affine<T> after = normalisation(stage);
    in_parallel([&](Index, Index begin, Index end) {
      for (Index image = begin; image < end; ++image)
        for (Index c = 0; c < channels; ++c)
          for (const Outlet<T>& outlet : outlets) {
            const T weight = outlet.weight * outlet.kept(image);
            const T centre = after.centre[c], gain = weight * after.gain[c], offset = weight * after.offset[c];
            const T* y = result(image, c);
            T* sum = outlet.plane(image, c);
            assign(sum, pixels, [=](auto at) { return at(sum) + (gain * (at(y) - centre) + offset); });
          }
    });
  }

  void backward() {
    if (!program.source_gradient) {  // only the mixing weights want a gradient
      if (!outlets.empty()) through_statistics(normalisation(stage));
      return;
    }
    if (outlets.empty()) outlets.push_back({program.inner_gradient, channels * pixels, pixels, 1, nullptr, nullptr});
    const Affine<T> after = normalisation(stage);
    const Affine<T> correction = through_statistics(after);
    std::vector<std::unique_ptr<Worker<T>>> workers(parts);
    in_parallel([&](Index part, Index begin, Index end) {
      Worker<T>& worker = *(workers[part] = std::make_unique<Worker<T>>(stage, window, before, true));
      for (Index image = begin; image < end; ++image) {
        for (Index c = 0; c < channels; ++c) gather_gradient(worker.result_gradient(c), image, c, after, correction);
        T* sums = (chained ? program.inner_gradient : program.source_gradient + stage.source_channel * in_pixels) +
                  image * input_step;
        if (chained) std::fill_n(sums, input_step, 0);
        worker.backward(sums, input(image), result(image, 0));
      }
    });
    const Index taps = stage.mid_channels * stage.fan_in * window.area;
    for (const auto& worker : workers) {
      for (Index i = 0; stage.spatial_gradient && i < taps; ++i) stage.spatial_gradient[i] += worker->spatial_sum(i);
      for (size_t i = 0; i < worker->pointwise_sums.size(); ++i) stage.pointwise_gradient[i] += worker->pointwise_sums[i];
    }
  }

 private:
  template <class Body> void in_parallel(Body body) const {
    share_out(parts, program.threads, [&](Index part) {
      body(part, part * program.images / parts, (part + 1) * program.images / parts);
    });
  }

  // Adds up the `size` sums that `body(sums, begin, end)` takes over each thread's images.
  template <class Body> std::vector<double> sum_in_parallel(Index size, Body body) const {
    std::vector<std::vector<double>> sums(parts);
    in_parallel([&](Index part, Index begin, Index end) {
      sums[part].resize(size);
      body(sums[part].data(), begin, end);
    });
    for (Index part = 1; part < parts; ++part)
      for (Index i = 0; i < size; ++i) sums[0][i] += sums[part][i];
    return sums[0];
  }

  const T* input(Index image) const {
    return (chained ? (&stage)[-1].result : program.source + stage.source_channel * in_pixels) + image * input_step;
  }

  const T* result(Index image, Index c) const {
    return (stage.kind == IDENTITY ? input(image) : stage.result + image * channels * pixels) + c * pixels;
  }

  void compute() {
    const auto sums = sum_in_parallel(2 * channels, [&](double* sums, Index begin, Index end) {
      Worker<T> worker(stage, window, before, false);
      for (Index image = begin; image < end; ++image) {
        worker.forward(stage.result + image * channels * pixels, input(image));
        for (Index c = 0; stage.moments && !stage.uses_running && c < channels; ++c) {
          // Centring each plane keeps the variance exact in float32 when the mean is large.
          const T* y = result(image, c);
          const T mean = sum_of<T>(pixels, [=](auto at) { return at(y); }) / pixels;
          sums[c] += double(mean) * pixels;
          sums[channels + c] += double(mean) * mean * pixels +
                                sum_of<T>(pixels, [=](auto at) { return (at(y) - mean) * (at(y) - mean); });
        }
      }
    });
    for (Index c = 0; stage.uses_running && c < channels; ++c) {
      stage.moments[c] = stage.running_mean[c];
      stage.moments[channels + c] = 1 / std::sqrt(stage.running_variance[c] + stage.epsilon);
    }
    if (stage.uses_running) return;
    const double count = program.images * pixels;
    for (Index c = 0; stage.moments && c < channels; ++c) {
      const double mean = sums[c] / count, variance = std::max(sums[channels + c] / count - mean * mean, 0.0);
      stage.moments[c] = mean;
      stage.moments[channels + c] = 1 / std::sqrt(variance + stage.epsilon);
      if (!stage.running_mean) continue;
      stage.running_mean[c] += stage.momentum * (mean - stage.running_mean[c]);
      stage.running_variance[c] += stage.momentum * (variance * count / (count - 1) - stage.running_variance[c]);
    }
    if (stage.batches_tracked) ++*stage.batches_tracked;
  }

  // Writes the gradients of the mixing weights and of BN's parameters. Returns the part of the result's
  // gradient that flows through the batch's mean and variance, which is affine in the result.
  Affine<T> through_statistics(const Affine<T>& after) const {
    Affine<T> correction(channels);
    std::fill(correction.gain.begin(), correction.gain.end(), 0);
    if (!stage.moments && !program.mix_gradient) return correction;
    const auto sums = sum_in_parallel(2 * channels * outlets.size(), [&](double* sums, Index begin, Index end) {
      for (Index image = begin; image < end; ++image) {
        double* pair = sums;
        for (Index c = 0; c < channels; ++c)
          for (const Outlet<T>& outlet : outlets) {
            const T *y = result(image, c), *g = outlet.plane(image, c), centre = after.centre[c];
            *pair++ += outlet.kept(image) * sum_of<T>(pixels, [=](auto at) { return at(g); });
            *pair++ += outlet.kept(image) * sum_of<T>(pixels, [=](auto at) { return at(g) * (at(y) - centre); });
          }
      }
    });
    const double count = program.images * pixels, *pair = sums.data();
    for (Index c = 0; c < channels; ++c) {
      double plain = 0, centred = 0;
      for (const Outlet<T>& outlet : outlets) {
        if (outlet.weight_gradient) *outlet.weight_gradient += after.offset[c] * pair[0] + after.gain[c] * pair[1];
        plain += outlet.weight * *pair++;
        centred += outlet.weight * *pair++;
      }
      if (!stage.moments) continue;
      const double inverse_deviation = stage.moments[channels + c];
      if (stage.scale_gradient) stage.scale_gradient[c] = centred * inverse_deviation;
      if (stage.shift_gradient) stage.shift_gradient[c] = plain;
      correction.centre[c] = after.centre[c];
      correction.gain[c] = -after.gain[c] * inverse_deviation * inverse_deviation * centred / count;
      correction.offset[c] = -after.gain[c] * plain / count;
    }
    return correction;
  }

  void gather_gradient(T* out, Index image, Index c, const Affine<T>& after, const Affine<T>& correction) const {
    const T *y = result(image, c), centre = correction.centre[c], gain = correction.gain[c],
            offset = correction.offset[c];
    for (const Outlet<T>& outlet : outlets) {
      const T *g = outlet.plane(image, c), weight = outlet.weight * outlet.kept(image) * after.gain[c];
      if (&outlet == outlets.data())
        assign(out, pixels, [=](auto at) { return weight * at(g) + (gain * (at(y) - centre) + offset); });
      else
        assign(out, pixels, [=](auto at) { return weight * at(g) + at(out); });
    }
  }
};

}  // namespace

// REAL is float or double, set when compiling.
extern "C" void forward(const Program<REAL>* program) {
  for (Index i = 0; i < program->stage_count; ++i) Pass<REAL>(*program, program->stages[i]).forward();
}

extern "C" void backward(const Program<REAL>* program) {
  for (Index i = program->stage_count - 1; i >= 0; --i) Pass<REAL>(*program, program->stages[i]).backward();
}
