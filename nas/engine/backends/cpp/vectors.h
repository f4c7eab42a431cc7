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

// A distance between rows. Left alone, GCC either adds it for every row, or runs out of registers for its multiples.
class Stride {
  Index once, thrice;  // in bytes. An address can double and quadruple them by itself.

  template <class T> static T hidden(T value) {
    asm("" : "+r"(value));
    return value;
  }

 public:
  explicit Stride(Index step) : once(hidden(step * sizeof(Real))), thrice(hidden(3 * once)) {}

  // Calls `body(row, place)` for COUNT rows, and returns the place of the next.
  template <int COUNT, class T, class Body> INLINE T* walk(T* first, Body body) const {
    auto address = reinterpret_cast<std::intptr_t>(first);
    UNROLL for (int row = 0; row < COUNT; ++row) {
      if (row && row % 4 == 0) address = hidden(address + 4 * once);
      body(row, reinterpret_cast<T*>(address + (row % 4 == 3 ? thrice : row % 4 * once)));
    }
    return reinterpret_cast<T*>(address + ((COUNT - 1) % 4 + 1) * once);
  }
};

// And it would let sums wander between registers, which costs a copy of each.
template <class V> INLINE inline void add_product(V& sum, V a, V b) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (sizeof(Real) == 4) asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else asm("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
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

// The same for a whole vector, at no cost.
template <int N = LANES> struct AllLanes {
  Vector<N> read(const Real* from) const { return load<N>(from); }
  void write(Real* to, Vector<N> value) const { store(to, value); }
  Vector<N> select(Vector<N> inside, Vector<N>) const { return inside; }
};

// Calls `body` with each number below `count`. The compiler's own unrolling takes longer to set up than a small plane.
template <class Body> INLINE inline void repeat(Index count, Body body) {
  Index i = 0;
  for (; i + 4 <= count; i += 4)
    UNROLL for (int k = 0; k < 4; ++k) body(i + k);
  for (; i < count; ++i) body(i);
}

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

// Every other lane of a and then of b, within each of the vector's PARTS.
template <int FIRST, int PARTS> struct EveryOther {
  static constexpr int source(int lane, int lanes) {
    const int part = lanes / PARTS, place = 2 * (lane % part) + FIRST;
    return place / part * lanes + lane / part * part + place % part;
  }
};

struct MiddleQuartersSwapped {
  static constexpr int source(int lane, int lanes) {
    const int quarter = lanes / 4, place = lane / quarter;
    return (place % 2 * 2 + place / 2) * quarter + lane % quarter;
  }
};

template <int FIRST, class V> inline V every_other(V a, V b) {
  if constexpr (VECTOR_BYTES != 32) return shuffle<EveryOther<FIRST, 1>>(a, b);
  else {  // AVX2 is slow to move single lanes between its halves
    const V halves = in_register(shuffle<EveryOther<FIRST, 2>>(a, b));
    return shuffle<MiddleQuartersSwapped>(halves, halves);
  }
}

template <int HALF> struct Interleaved {
  static constexpr int source(int lane, int lanes) { return lane % 2 * lanes + (HALF * lanes + lane) / 2; }
};

// Blocks of SIZE lanes from a and b in turn: each in its own place, or else its neighbour.
template <int SIZE, bool NEIGHBOUR> struct Alternating {
  static constexpr int source(int lane, int lanes) {
    return (lane & SIZE ? lanes : 0) + (NEIGHBOUR ? lane ^ SIZE : lane);
  }
};

// Lane k of the result is the total of vectors[k]. It is a binary tree, of which only the last levels move lanes far.
template <int COUNT, int SIZE = LANES> INLINE inline Vector<> totals(const Vector<>* vectors) {
  if constexpr (SIZE == 1) return vectors[0];
  else {
    constexpr int HALF = SIZE / 2;
    Vector<> a = totals<std::min(COUNT, HALF), HALF>(vectors), b = a;
    if constexpr (COUNT > HALF) b = totals<COUNT - HALF, HALF>(vectors + HALF);
    return shuffle<Alternating<HALF, false>>(a, b) + shuffle<Alternating<HALF, true>>(a, b);
  }
}

// Writes the total of each vector, and then anything up to a whole vector.
template <int COUNT> INLINE inline void store_totals(Real* to, const Vector<>* vectors) {
  store(to, totals<std::min(COUNT, LANES)>(vectors));
  if constexpr (COUNT > LANES) store_totals<COUNT - LANES>(to + LANES, vectors + LANES);
}

inline double total(Vector<> vector) {
  double sum = 0;
  UNROLL for (int lane = 0; lane < LANES; ++lane) sum += vector[lane];
  return sum;
}
