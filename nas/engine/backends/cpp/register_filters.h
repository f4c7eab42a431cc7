// A stage's filters for AVX-512, on square planes whose rows are half a vector, one or two: CIFAR's three sizes.
//
// Nothing is padded or copied. Each vector is loaded and activated once, and slid sideways in its register.
#pragma once
#include "stage.h"
#include "upcoming.h"

#ifdef __AVX512F__
template <class Body, int... I> INLINE inline void for_constants(std::integer_sequence<int, I...>, Body body) {
  (body(Constant<I>{}), ...);
}

template <int SIDE, int SIZE, int DILATION> class SquarePlane {
  static constexpr int REACH = SIZE / 2, AREA = SIZE * SIZE, WORDS = sizeof(Real) / 4;
  static constexpr bool PAIRED = SIDE < LANES;  // a vector holds two rows
  static constexpr int ACROSS = PAIRED ? 1 : SIDE / LANES, VECTORS = SIDE * SIDE / LANES;
  static constexpr auto COLUMNS = std::make_integer_sequence<int, SIZE>{};

  // The lanes of a and then b, from lane FIRST on.
  template <int FIRST> INLINE static Vector<> joined(Vector<> a, Vector<> b, __mmask16 kept = 0xffff) {
    return Vector<>(_mm512_maskz_alignr_epi32(kept, __m512i(b), __m512i(a), FIRST * WORDS));
  }

  // The pixels under a column of taps, for vector i of some whole rows.
  template <int COLUMN> INLINE static Vector<> under(const Vector<>* rows, int i) {
    constexpr int BY = (COLUMN - REACH) * DILATION, DISTANCE = BY < 0 ? -BY : BY;
    if constexpr (BY == 0) return rows[i];
    else if constexpr (PAIRED) {
      constexpr int INSIDE = ((1 << (SIDE - DISTANCE) * WORDS) - 1) << (BY < 0 ? DISTANCE * WORDS : 0);
      return joined<(LANES + BY) % LANES>(rows[i], rows[i], INSIDE | INSIDE << SIDE * WORDS);
    } else if constexpr (BY > 0) return joined<BY>(rows[i], (i + 1) % ACROSS ? rows[i + 1] : Vector<>{});
    else return joined<LANES + BY>(i % ACROSS ? rows[i - 1] : Vector<>{}, rows[i]);
  }

 public:
  // `read(pixel)` gives a vector of the input, and `write(pixel, value)` takes one of the output.
  // A few rows at a time add to all the sums that they reach, and the unfinished sums are carried on.
  template <bool FLIPPED, class Read, class Write>
  INLINE static void correlate(const Real* filter, Upcoming& upcoming, Read read, Write write) {
    constexpr int PASSES = PAIRED ? 1 : DILATION;  // over rows that never meet
    constexpr int COUNT = VECTORS / PASSES, CHUNK = std::min(COUNT, ACROSS > 1 && SIZE > 3 ? 4 : 8);
    // There is a sum for each place where a vector can begin, which is each row if they are paired.
    constexpr int PER_VECTOR = PAIRED ? 2 : 1, PER_TAP = PAIRED ? DILATION : ACROSS, HALO = REACH * PER_TAP;
    for (Index pass = 0; pass < PASSES; ++pass) {
      auto pixel = [=](Index first, int i) {  // `first` begins a row
        const int column = (i + HALO * ACROSS) % ACROSS;
        return ((first + i - column) * PASSES + pass * ACROSS + column) * LANES;
      };
      Vector<> sums[PER_VECTOR * CHUNK + 2 * HALO] = {};
      for (Index first = 0; first < COUNT; first += CHUNK) {
        upcoming.keep_up(CHUNK * AREA * LANES);
        if constexpr (SIZE > 3) asm("" : "+r"(filter));  // hoisted out of the loop, the weights would spill
        Vector<> rows[CHUNK];
        UNROLL for (int i = 0; i < CHUNK; ++i) rows[i] = read(pixel(first, i));
        for_constants(COLUMNS, [&](auto x) INLINE {
          UNROLL for (int i = 0; i < CHUNK; ++i) {
            const Vector<> value = under<x>(rows, i);
            UNROLL for (int y = 0; y < SIZE; ++y) {
              const Real weight = filter[FLIPPED ? AREA - 1 - y * SIZE - x : y * SIZE + x];
              add_product(sums[PER_VECTOR * i + (SIZE - 1 - y) * PER_TAP], broadcast(weight), value);
            }
          }
        });
        if constexpr (PAIRED) {
          UNROLL for (int i = 0; i < CHUNK; ++i) {
            const Vector<>* const sum = sums + HALO + 2 * i;
            write(i * LANES, DILATION % 2 ? *sum + joined<SIDE>(sum[-1], sum[1]) : *sum);
          }
        } else {
          UNROLL for (int i = 0; i < CHUNK; ++i)
            if (first || i >= HALO) write(pixel(first, i - HALO), sums[i]);
          UNROLL for (int i = 0; i < CHUNK + 2 * HALO; ++i) sums[i] = i < 2 * HALO ? sums[CHUNK + i] : Vector<>{};
        }
      }
      if constexpr (!PAIRED)
        UNROLL for (int i = 0; i < HALO; ++i) write(pixel(COUNT, i - HALO), sums[i]);
    }
  }

  // Adds each weight's gradient to its own vector in `totals`.
  template <class Read>
  INLINE static void add_gradients(Real* totals, const Real* gradient, Upcoming& upcoming, Read read) {
    Vector<> sums[AREA];
    UNROLL for (int tap = 0; tap < AREA; ++tap) sums[tap] = load(totals + tap * LANES);
    auto add_row = [&](Index row) INLINE {
      Vector<> rows[ACROSS];
      UNROLL for (int i = 0; i < ACROSS; ++i) rows[i] = read(row * SIDE + i * LANES);
      UNROLL for (int i = 0; i < ACROSS; ++i) {
        Vector<> values[SIZE];
        for_constants(COLUMNS, [&](auto x) INLINE { values[x] = under<x>(rows, i); });
        UNROLL for (int y = 0; y < SIZE; ++y) {
          const Index reached = row - (y - REACH) * DILATION;
          if (reached < -PAIRED || reached >= SIDE) continue;
          Vector<> slope;
          if (PAIRED && reached == -1) slope = joined<LANES / 2>(Vector<>{}, load(gradient));
          else if (PAIRED && reached == SIDE - 1)
            slope = joined<LANES / 2>(load(gradient + SIDE * SIDE - LANES), Vector<>{});
          else slope = load(gradient + reached * SIDE + i * LANES);
          UNROLL for (int x = 0; x < SIZE; ++x) add_product(sums[y * SIZE + x], slope, values[x]);
        }
      }
    };
    if constexpr (PAIRED) {
      upcoming.keep_up(AREA * SIDE * SIDE);
      UNROLL for (int row = 0; row < SIDE; row += 2) add_row(row);
    } else {
      for (Index top = 0; top < SIDE; top += 4) {
        upcoming.keep_up(AREA * 4 * SIDE);
        _Pragma("GCC unroll 1") for (Index row = top; row < top + 4; ++row) add_row(row);
      }
    }
    UNROLL for (int tap = 0; tap < AREA; ++tap) store(totals + tap * LANES, sums[tap]);
  }
};

// Does what `PaddedFilters` does, for the stages that it `suits`.
class RegisterFilters {
  const Stage& stage;
  const Real* const filters;

  template <class Body> void with_plane(Body body) const {
    auto with_side = [&](auto side) {
      if (stage.kernel == 3) stage.dilation == 1 ? body(SquarePlane<side, 3, 1>{}) : body(SquarePlane<side, 3, 2>{});
      else stage.dilation == 1 ? body(SquarePlane<side, 5, 1>{}) : body(SquarePlane<side, 5, 2>{});
    };
    if (stage.window.width < LANES) with_side(Constant<LANES / 2>{});
    else if (stage.window.width == LANES) with_side(Constant<LANES>{});
    else with_side(Constant<2 * LANES>{});
  }

  static auto activated(Input input, Index image, Index c) {
    return [x = input.planes[image][c], f = activation(input, c)](Index pixel) { return f(load(x + pixel)); };
  }

  template <class Plane> NOINLINE void apply(Plane, Image out, Input input, Index image, Upcoming& upcoming) const {
    const Index area = stage.window.area;
    for (const Links& links : stage.reads) {
      bool adding = false;
      for (const auto [c, filter] : links) {
        auto write = [=, to = out.data](Index pixel, Vector<> sum) {
          store(to + pixel, adding ? load(to + pixel) + sum : sum);
        };
        Plane::template correlate<false>(filters + filter * area, upcoming, activated(input, image, c), write);
        adding = true;
      }
      out = out.from(1);
    }
  }

  template <class Plane>
  NOINLINE void give_input_gradient(Plane, Destination to, Input input, Index image, Image gradient,
                                    Upcoming& upcoming) const {
    const Index area = stage.window.area;
    for (Index c = 0; c < stage.in_channels; ++c) {
      const Real* const x = input.planes[image][c];
      bool adding = to.adding;
      for (const auto [m, filter] : stage.is_read_by[c]) {
        auto read = [from = gradient[m]](Index pixel) { return load(from + pixel); };
        auto write = [=, out = to.planes[image][c], gate = relu_gate(input, c)](Index pixel, Vector<> sum) {
          const Vector<> passed = gate(load(x + pixel), sum);
          store(out + pixel, adding ? load(out + pixel) + passed : passed);
        };
        Plane::template correlate<true>(filters + filter * area, upcoming, read, write);
        adding = true;
      }
    }
  }

  template <class Plane>
  NOINLINE void add_gradients(Plane, Real* sums, Input input, Index image, Image gradient, Upcoming& upcoming) const {
    for (Index m = 0; m < stage.filters; ++m)
      for (const auto [c, filter] : stage.reads[m])
        Plane::add_gradients(sums + filter * stage.window.area * LANES, gradient[m], upcoming,
                             activated(input, image, c));
  }

 public:
  static bool suits(const Stage& stage) {
    const Index side = stage.window.width;
    auto is_unread = [](const Links& links) { return links.empty(); };
    return stage.stride == 1 && (stage.kernel == 3 || stage.kernel == 5) && stage.dilation <= 2 &&
           stage.window.height == side && (2 * side == LANES || side == LANES || side == 2 * LANES) &&
           std::none_of(stage.is_read_by.begin(), stage.is_read_by.end(), is_unread);
  }

  RegisterFilters(const Stage& stage, const Real* filters, Wanted) : stage(stage), filters(filters) {}

  Index lanes() const { return LANES; }

  void apply(Image out, Input input, Index image, Upcoming& upcoming) const {
    with_plane([&](auto plane) { apply(plane, out, input, image, upcoming); });
  }

  void give_input_gradient(Destination to, Input input, Index image, Image gradient, Upcoming& upcoming) const {
    with_plane([&](auto plane) { give_input_gradient(plane, to, input, image, gradient, upcoming); });
  }

  void revisit(Real* sums, bool replacing, Input input, Index image, Image gradient, Upcoming& upcoming) const {
    if (sums) with_plane([&](auto plane) { add_gradients(plane, sums, input, image, gradient, upcoming); });
    if (replacing) apply(gradient, input, image, upcoming);
  }
};
#endif
