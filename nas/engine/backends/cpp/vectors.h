// Loops over flat arrays and small matrix products, on the compiler's portable vector type.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

using Index = std::int64_t;

template <class T> constexpr Index LANES = 32 / sizeof(T);
template <class T> struct VectorOf { typedef T type __attribute__((vector_size(32))); };
template <class T> using Vector = typename VectorOf<T>::type;

inline Index round_up(Index n, Index step) { return (n + step - 1) / step * step; }

template <class T> inline Vector<T> load(const T* from) {
  Vector<T> value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T> inline void store(T* to, Vector<T> value) { std::memcpy(to, &value, sizeof value); }

template <class T> inline T total(Vector<T> v) {
  if constexpr (LANES<T> == 8) return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
  else return (v[0] + v[2]) + (v[1] + v[3]);
}

// GCC would otherwise load a value again for each product that uses it.
template <class V> inline V in_register(V value) {
#ifdef __AVX2__
  asm("" : "+x"(value));
#endif
  return value;
}

// out[k] += the total of vectors[k], for the first `count` of four.
template <class T> inline void add_totals(T* out, const Vector<T> (&vectors)[4], Index count) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<T, float>)
    if (count >= 4) {
      const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(vectors[0], vectors[1]), _mm256_hadd_ps(vectors[2], vectors[3]));
      return _mm_storeu_ps(out, _mm_loadu_ps(out) + (_mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1)));
    }
#endif
  UNROLL for (int k = 0; k < 4; ++k)
    if (k < count) out[k] += total<T>(vectors[k]);
}

// Zeroed scratch memory that starts on a cache line.
template <class T> class Buffer {
  std::vector<T> storage;

 public:
  T* const data;
  explicit Buffer(Index size)
      : storage(size + 64 / sizeof(T)),
        data(reinterpret_cast<T*>(round_up(reinterpret_cast<std::intptr_t>(storage.data()), 64))) {}
  Buffer(const Buffer&) = delete;
};

// In the next two, `formula(at)` reads its arrays through `at(array)`, which gives a vector or, in the
// tail, one number. Each formula is thus written once.
template <class T, class Formula> inline void assign(T* out, Index n, Formula formula) {
  Index i = 0;
#pragma GCC unroll 4
  for (; i + LANES<T> <= n; i += LANES<T>) store(out + i, formula([=](const T* p) { return load(p + i); }));
  for (; i < n; ++i) out[i] = formula([=](const T* p) { return p[i]; });
}

template <class T, class Formula> inline T sum_of(Index n, Formula formula) {
  constexpr Index L = LANES<T>;
  Vector<T> sums[4] = {};
  Index i = 0;
  for (; i + 4 * L <= n; i += 4 * L)
    for (int k = 0; k < 4; ++k) sums[k] += formula([=](const T* p) { return load(p + i + k * L); });
  for (; i + L <= n; i += L) sums[0] += formula([=](const T* p) { return load(p + i); });
  T sum = total<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < n; ++i) sum += formula([=](const T* p) { return p[i]; });
  return sum;
}

// out[r] = Σ_k matrix[r·row_step + k·column_step] · in[k], on rows of `length`, a multiple of two vectors.
template <class T>
void multiply(T* out, Index out_pitch, Index rows, const T* matrix, Index row_step, Index column_step,
              const T* in, Index in_pitch, Index columns, Index length) {
  constexpr Index L = LANES<T>;
  for (Index i = 0; i < length; i += 2 * L)
    for (Index first = 0; first < rows; first += 4) {
      Index row[4];
      for (int r = 0; r < 4; ++r) row[r] = std::min(first + r, rows - 1);  // a short block repeats a row
      Vector<T> left[4] = {}, right[4] = {};
      for (Index k = 0; k < columns; ++k) {
        const Vector<T> a = load(in + k * in_pitch + i), b = load(in + k * in_pitch + i + L);
        for (int r = 0; r < 4; ++r) {
          const T weight = matrix[row[r] * row_step + k * column_step];
          left[r] += weight * a;
          right[r] += weight * b;
        }
      }
      for (int r = 0; r < 4; ++r) {
        store(out + row[r] * out_pitch + i, left[r]);
        store(out + row[r] * out_pitch + i + L, right[r]);
      }
    }
}

// out[r·columns + k] += a[r] · b[k], the dot products of rows of `length`, a multiple of one vector.
template <class T>
void add_dot_products(T* out, const T* a, Index rows, const T* b, Index columns, Index pitch, Index length) {
  for (Index first = 0; first < columns; first += 4) {
    const T* column[4];
    for (int k = 0; k < 4; ++k) column[k] = b + std::min(first + k, columns - 1) * pitch;
    for (Index row = 0; row < rows; row += 2) {
      const T *a0 = a + row * pitch, *a1 = a + std::min(row + 1, rows - 1) * pitch;
      Vector<T> upper[4] = {}, lower[4] = {};
      for (Index i = 0; i < length; i += LANES<T>) {
        const Vector<T> u = load(a0 + i), v = load(a1 + i);
        UNROLL for (int k = 0; k < 4; ++k) {
          const Vector<T> value = in_register(load(column[k] + i));
          upper[k] += value * u;
          lower[k] += value * v;
        }
      }
      add_totals<T>(out + row * columns + first, upper, columns - first);
      if (row + 1 < rows) add_totals<T>(out + (row + 1) * columns + first, lower, columns - first);
    }
  }
}
