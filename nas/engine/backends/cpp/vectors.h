// The compiler's portable vectors, and the few things that differ between instruction sets.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

using Index = std::int64_t;
using Real = REAL;  // float or double, set when compiling

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32, REGISTERS = 16;
#else
constexpr int VECTOR_BYTES = 16, REGISTERS = 16;
#endif

constexpr int LANES = VECTOR_BYTES / sizeof(Real);
constexpr int NARROW_LANES = VECTOR_BYTES == 64 ? LANES / 2 : LANES;  // for rows that would half fill a vector
constexpr int LINE_BYTES = 64, LINE = LINE_BYTES / sizeof(Real);      // of the cache

template <int N> struct VectorOf { typedef Real type __attribute__((vector_size(N * sizeof(Real)))); };
template <int N = LANES> using Vector = typename VectorOf<N>::type;
template <int N> using Constant = std::integral_constant<int, N>;

inline Index divide_up(Index n, Index step) { return (n + step - 1) / step; }
inline Index round_up(Index n, Index step) { return divide_up(n, step) * step; }

template <int N = LANES> inline Vector<N> broadcast(Real value) { return value - Vector<N>{}; }

template <int N = LANES> inline Vector<N> load(const Real* from) {
  Vector<N> value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V> inline void store(Real* to, V value) { std::memcpy(to, &value, sizeof value); }

INLINE inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// GCC would otherwise load a value again for each product that uses it.
template <class V> inline V in_register(V value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

// A vector's first `count` lanes. Memory under the other lanes is never touched, and reads as zero.
#ifdef __AVX512F__
template <int N = LANES> class FirstLanes {
  using V = Vector<N>;
  const __mmask16 words;

 public:
  explicit FirstLanes(Index count) : words((1 << std::clamp<Index>(count, 0, N) * sizeof(Real) / 4) - 1) {}

  V read(const Real* from) const {
    if constexpr (N == LANES) return V(_mm512_maskz_loadu_ps(words, from));
    else return V(_mm256_maskz_loadu_ps(words, from));
  }

  void write(Real* to, V value) const {
    if constexpr (N == LANES) _mm512_mask_storeu_ps(to, words, __m512(value));
    else _mm256_mask_storeu_ps(to, words, __m256(value));
  }

  V select(V inside, V outside) const {
    if constexpr (N == LANES) return V(_mm512_mask_blend_ps(words, __m512(outside), __m512(inside)));
    else return V(_mm256_mask_blend_ps(words, __m256(outside), __m256(inside)));
  }
};
#else
template <int N = LANES> class FirstLanes {
  using V = Vector<N>;
  const Index count;
  decltype(V{} < V{}) chosen;

 public:
  explicit FirstLanes(Index count) : count(count) {
    V lanes;
    UNROLL for (int lane = 0; lane < N; ++lane) lanes[lane] = lane;
    chosen = lanes < broadcast<N>(count);
  }

  V read(const Real* from) const {
    if (count >= N) return load<N>(from);
#ifdef __AVX2__
    return V(_mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(chosen)));
#else
    V value = {};
    UNROLL for (int lane = 0; lane < N - 1; ++lane)
      if (lane < count) value[lane] = from[lane];
    return value;
#endif
  }

  void write(Real* to, V value) const {
    if (count >= N) return store(to, value);
#ifdef __AVX2__
    _mm256_maskstore_ps(reinterpret_cast<float*>(to), __m256i(chosen), __m256(value));
#else
    UNROLL for (int lane = 0; lane < N - 1; ++lane)
      if (lane < count) to[lane] = value[lane];
#endif
  }

  V select(V inside, V outside) const { return chosen ? inside : outside; }
};
#endif

template <class Order, class V, int... LANE> inline V shuffle(V a, V b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::source(LANE, sizeof...(LANE))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Order::source(LANE, sizeof...(LANE))...});
#endif
}

// Each lane of the result is the lane that `Order` names, counting through a and then b.
template <class Order, class V> inline V shuffle(V a, V b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(Real)>{});
}

template <int FIRST> struct EveryOther {
  static constexpr int source(int lane, int) { return 2 * lane + FIRST; }
};

template <int HALF> struct Interleaved {
  static constexpr int source(int lane, int lanes) { return lane % 2 * lanes + (HALF * lanes + lane) / 2; }
};

// Lane k of the result is the total of vectors[k].
template <int COUNT> INLINE inline Vector<> totals(const Vector<>* vectors) {
  auto add_pairs = [](Vector<> a, Vector<> b) { return shuffle<EveryOther<0>>(a, b) + shuffle<EveryOther<1>>(a, b); };
  Vector<> level[LANES] = {};
  UNROLL for (int k = 0; k < COUNT; ++k) level[k] = vectors[k];
  UNROLL for (int node = 0; node < LANES - 1; ++node)  // a binary tree, kept in a ring
    level[node] = add_pairs(level[2 * node % LANES], level[(2 * node + 1) % LANES]);
  return level[LANES - 2];
}

inline double total(Vector<> vector) {
  double sum = 0;
  UNROLL for (int lane = 0; lane < LANES; ++lane) sum += vector[lane];
  return sum;
}
