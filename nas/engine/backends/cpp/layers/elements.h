// Activations are channels-last, and stored as `Element`. Sums are always taken in `Real`.
#pragma once
#include "../team.h"

#ifdef BFLOAT16
using Element = std::uint16_t;

// Up to a vector's worth of neighbouring channels. The rest read as zero.
class Channels {
  const __mmask16 mask;

 public:
  explicit Channels(Index count) : mask((1 << std::clamp<Index>(count, 0, LANES)) - 1) {}

  Vector<> read(const Element* from) const { return Vector<>(_mm512_slli_epi32(widened(from), 16)); }
  void write(Element* to, Vector<> value) const {
    _mm256_mask_storeu_epi16(to, mask, __m256i(_mm512_cvtneps_pbh(value)));
  }

  // Each lane holds one channel of `count` images, which lie `step` apart.
  Vector<> packed(const Element* from, Index step, Index count) const {
    return Vector<>(count > 1 ? widened(from) | __m512i(read(from + step)) : widened(from));
  }

 private:
  __m512i widened(const Element* from) const { return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from)); }
};

inline Vector<> in_every_lane(const Real* word) { return _mm512_set1_ps(*word); }

// Each lane holds two elements, and gains both their products.
INLINE inline void add_products(Vector<>& sum, Vector<> a, Vector<> b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#else
using Element = Real;

struct Channels : FirstLanes<> {
  using FirstLanes::FirstLanes;
  Vector<> packed(const Element* from, Index, Index) const { return read(from); }
};

inline Vector<> in_every_lane(const Real* word) { return broadcast(*word); }
INLINE inline void add_products(Vector<>& sum, Vector<> a, Vector<> b) { add_product(sum, a, b); }
#endif

constexpr int PACKED = sizeof(Real) / sizeof(Element);  // the elements in a word, which fills a lane

// An image's shape.
struct Map {
  Index height, width, channels;

  Index pixels() const { return height * width; }
  Index size() const { return pixels() * channels; }
};

// Calls `body(thread, first, end)` for unbroken ranges, so that a thread meets the same images in every kernel.
template <class Body> void in_ranges(Index count, Index threads, Body body) {
  share_out(threads, threads, [&](Index part) { body(part, part * count / threads, (part + 1) * count / threads); });
}
