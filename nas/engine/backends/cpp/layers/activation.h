// What follows a convolution: a maximum of each 2×2 pixels or not, BN, and GELU. Each pass over memory does all that
// it can, and Python turns one pass's sums into the next one's factors.
#pragma once
#include <cmath>

#include "elements.h"

// The standard normal distribution's function and its density.
struct Normal {
  Vector<> below, density;

  INLINE explicit Normal(Vector<> x) {
    constexpr Real PEAK = 0.39894228040143268;
    if constexpr (sizeof(Real) == 8)
      for (int lane = 0; lane < LANES; ++lane) {
        below[lane] = std::erfc(-x[lane] * M_SQRT1_2) / 2;
        density[lane] = PEAK * std::exp(-x[lane] * x[lane] / 2);
      }
    else {  // Abramowitz and Stegun's formula 26.2.17, which is off by less than 1e-7
      constexpr Real TERMS[] = {1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530, 0};
      density = PEAK * power_of_two(x * x * Real(-M_LOG2E / 2));
      const Vector<> tail = density * polynomial(TERMS, 1 / (1 + Real(0.2316419) * (x < 0 ? -x : x)));
      below = x < 0 ? tail : 1 - tail;
    }
  }

 private:
  template <int COUNT> INLINE static Vector<> polynomial(const Real (&terms)[COUNT], Vector<> x) {
    Vector<> sum = broadcast(terms[0]);
    UNROLL for (int k = 1; k < COUNT; ++k) sum = sum * x + terms[k];
    return sum;
  }

  INLINE static Vector<> power_of_two(Vector<> x) {
    using Bits = decltype(x < x);
    constexpr Real TAYLOR[] = {1.5403530e-4, 1.3333558e-3, 9.6181291e-3, 0.055504109, 0.24022651, 0.69314718, 1};
    constexpr Real ROUNDER = 3 << 22, LEAST = -60;  // which keeps later products clear of the slow denormals
    x = x < LEAST ? broadcast(LEAST) : x;
    const Vector<> rounded = x + ROUNDER;  // its lowest bits are the whole number
    return Vector<>(Bits(polynomial(TAYLOR, x - (rounded - ROUNDER))) + (Bits(rounded) << 23));
  }
};

// `factors` and each image's `sums` have rows of one number for each channel.
struct Activation {
  Index threads, images;
  Map in, out;  // they differ if it pools

  bool pools() const { return in.height != out.height; }

  // Gives each image's mean and variance. If it pools, it also writes the maxima, and which corner each came from.
  void pool(const Element* x, Element* maxima, Element* corners, Real* sums) const {
    each_vector([&](const Activation shape, Index image, Index channel, Channels channels, FirstLanes<> reals) {
      const Element* first = x + image * shape.in.size() + channel;
      const Vector<> pivot = channels.read(first);  // or a large mean would drown the variance
      Vector<> sum = {}, squares = {};
      const Element* next = x + (image + 1) * shape.in.size() + channel * shape.in.pixels();  // a share of it
      shape.each_pixel(image, channel, [&](Index from, Index to) INLINE {
        Vector<> best = channels.read(x + from), corner = {};
        if (shape.pools()) {
          UNROLL for (int k = 0; k < 4; ++k) prefetch(next), next += LANES;
          UNROLL for (int k = 1; k < 4; ++k) {
            const Vector<> value = channels.read(x + from + shape.corner(k));
            const auto wins = (value > best) | (value != value);
            best = wins ? value : best, corner = wins ? broadcast(k) : corner;
          }
          channels.write(maxima + to, best), channels.write(corners + to, corner);
        }
        sum += best - pivot, squares += (best - pivot) * (best - pivot);
      });
      const Real count = shape.out.pixels();
      reals.write(sums + 2 * image * out.channels + channel, pivot + sum / count);
      reals.write(sums + (2 * image + 1) * out.channels + channel, (squares - sum * sum / count) / count);
    });
  }

  // The factors are BN's mean, its scale over the deviation, and its shift.
  void activate(const Element* z, const Real* factors, Element* y) const {
    each_vector([&](const Activation shape, Index image, Index channel, Channels channels, FirstLanes<> reals) {
      const Factors norm = factors_of(factors + channel, reals);
      shape.each_pixel(image, channel, [&](Index, Index place) INLINE {
        const Vector<> normal = (channels.read(z + place) - norm.mean) * norm.scale + norm.shift;
        channels.write(y + place, normal * Normal(normal).below);
      });
    });
  }

  // Gives the slopes of BN's output. Each image has their sum, and that of their products with the centred input.
  void through_gelu(const Element* upstream, const Element* z, const Real* factors, Element* slopes, Real* sums) const {
    each_vector([&](const Activation shape, Index image, Index channel, Channels channels, FirstLanes<> reals) {
      const Factors norm = factors_of(factors + channel, reals);
      Vector<> sum = {}, products = {};
      shape.each_pixel(image, channel, [&](Index, Index place) INLINE {
        const Vector<> centred = channels.read(z + place) - norm.mean, normal = centred * norm.scale + norm.shift;
        const Normal gauss(normal);
        const Vector<> slope = channels.read(upstream + place) * (gauss.below + normal * gauss.density);
        channels.write(slopes + place, slope);
        sum += slope, products += slope * centred;
      });
      reals.write(sums + 2 * image * out.channels + channel, sum);
      reals.write(sums + (2 * image + 1) * out.channels + channel, products);
    });
  }

  // The batch's statistics add a line in the input to its gradient, and `through_statistics` are that line's factors.
  void through_norm(const Element* slopes, const Element* z, const Element* corners, const Real* factors,
                    const Real* through_statistics, Element* gradient) const {
    each_vector([&](const Activation shape, Index image, Index channel, Channels channels, FirstLanes<> reals) {
      const Vector<> scale = factors_of(factors + channel, reals).scale;
      const Factors line = factors_of(through_statistics + channel, reals);
      shape.each_pixel(image, channel, [&](Index to, Index place) INLINE {
        const Vector<> value =
            channels.read(slopes + place) * scale + (channels.read(z + place) - line.mean) * line.scale + line.shift;
        if (!shape.pools()) return channels.write(gradient + to, value);
        const Vector<> corner = channels.read(corners + place);
        UNROLL for (int k = 0; k < 4; ++k)
          channels.write(gradient + to + shape.corner(k), corner == Real(k) ? value : Vector<>{});
      });
    });
  }

 private:
  struct Factors {
    Vector<> mean, scale, shift;
  };

  Factors factors_of(const Real* rows, FirstLanes<> reals) const {
    return {reals.read(rows), reals.read(rows + out.channels), reals.read(rows + 2 * out.channels)};
  }

  Index corner(int k) const { return (k / 2 * in.width + k % 2) * in.channels; }

  // The body takes a copy of the shape, which the compiler knows that no store can change.
  template <class Body> void each_vector(Body body) const {
    in_ranges(images, threads, [&](Index, Index first, Index end) {
      for (Index image = first; image < end; ++image)
        for (Index channel = 0, left = out.channels; left > 0; channel += LANES, left -= LANES)
          body(*this, image, channel, Channels(left), FirstLanes<>(left));
    });
  }

  // Calls `body` with the place of each window in the input, and that of its pixel in the output.
  template <class Body> INLINE void each_pixel(Index image, Index channel, Body body) const {
    const Index step = (1 + pools()) * in.channels;
    Index to = image * out.size() + channel;
    for (Index i = 0; i < out.height; ++i)
      for (Index j = 0, from = image * in.size() + channel + i * in.width * step; j < out.width; ++j)
        body(from + j * step, to), to += out.channels;
  }
};
