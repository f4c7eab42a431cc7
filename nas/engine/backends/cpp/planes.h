// Views of NCHW memory, and loops over one plane: a channel of an image.
#pragma once
#include <vector>

#include "vectors.h"
#ifdef __linux__
#include <sys/mman.h>
#endif

struct Image {
  Real* data;
  Index pitch;  // from one plane to the next

  Real* operator[](Index channel) const { return data + channel * pitch; }
  Image from(Index channel) const { return {(*this)[channel], pitch}; }
};

struct Batch {
  Real* data;
  Index image_step, pitch;

  Image operator[](Index image) const { return {data + image * image_step, pitch}; }
  Batch from(Index image) const { return {data + image * image_step, image_step, pitch}; }
  Batch channels(Index first, Index step = 1) const { return {data + first * pitch, image_step, step * pitch}; }
};

// With small pages, every plane that a pass streams through would begin with a walk of the page tables.
inline void prefer_huge_pages([[maybe_unused]] Real* data, [[maybe_unused]] Index size) {
#ifdef MADV_HUGEPAGE
  constexpr Index PAGE = 2 << 20;
  const Index begin = round_up(reinterpret_cast<std::intptr_t>(data), PAGE);
  const Index end = reinterpret_cast<std::intptr_t>(data + size) / PAGE * PAGE;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory that starts on a cache line.
class Buffer {
  void* const memory;

 public:
  const Index size;
  Real* const data;

  explicit Buffer(Index size)
      : memory(operator new(size * sizeof(Real) + LINE_BYTES)), size(size),
        data(reinterpret_cast<Real*>(round_up(reinterpret_cast<std::intptr_t>(memory), LINE_BYTES))) {}
  Buffer(Index size, Real value) : Buffer(size) {
    if (value == 0) std::memset(data, 0, size * sizeof(Real));
    else std::fill_n(data, size, value);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { operator delete(memory); }
};

// Planes for the matrix products, which work on whole vectors: the lanes past a plane's end are zero.
// A channel's planes lie side by side, so that a product can take several small images as one.
class ScratchBatch : Buffer, public Batch {
  // An odd number of cache lines, so that a column of vectors does not crowd into one set of the cache.
  static Index pitch_for(Index pixels, Index images) {
    return (divide_up(images * round_up(pixels, LANES), LINE) | 1) * LINE;
  }

 public:
  ScratchBatch(Index channels, Index pixels, Index images = 1)
      : Buffer(channels * pitch_for(pixels, images)),
        Batch{Buffer::data, round_up(pixels, LANES), pitch_for(pixels, images)} {
    for (Index image = 0; pixels % LANES && image < images; ++image)
      for (Index c = 0; c < channels; ++c) store((*this)[image][c] + pixels / LANES * LANES, Vector<>{});
  }
};

struct ScratchImage : private ScratchBatch, Image {
  using Image::data, Image::pitch, Image::from, Image::operator[];

  ScratchImage(Index channels, Index pixels) : ScratchBatch(channels, pixels), Image(ScratchBatch::operator[](0)) {}
};

// One channel's BN, or any other line. Centring first keeps float32 accurate when the mean is large.
struct Affine {
  Real centre = 0, gain = 1, offset = 0;

  template <class V> V operator()(V x) const { return gain * (x - centre) + offset; }
  Affine times(Real factor) const { return {centre, gain * factor, offset * factor}; }
};

// A formula reads its planes through `at(plane)`, so that it serves both whole vectors and the last few lanes.
template <class Formula> INLINE inline void assign(Real* out, Index pixels, Formula formula) {
  const Index vectors = std::size_t(pixels) / LANES, i = vectors * LANES;
  repeat(vectors, [&](Index k) INLINE {
    store(out + k * LANES, formula([=](const Real* plane) { return load(plane + k * LANES); }));
  });
  if (i == pixels) return;
  const FirstLanes<> rest(pixels - i);
  rest.write(out + i, formula([&](const Real* plane) { return rest.read(plane + i); }));
}

template <class Formula> INLINE inline void add(Real* out, Index pixels, Formula formula) {
  assign(out, pixels, [=](auto at) { return at(out) + formula(at); });
}

// Σa and Σa·b in each of many slots, which is what BN needs in either direction. The lanes are added up last.
class PairSums {
  Buffer lanes;

 public:
  struct Totals { double plain = 0, product = 0; };

  explicit PairSums(Index slots) : lanes(2 * slots * LANES, 0) {}

  template <class A, class B> INLINE void add(Index slot, Index pixels, Real factor, A a, B b) {
    constexpr int CHAINS = 4;  // independent sums, to hide the latency of each
    Vector<> plain[CHAINS] = {}, product[CHAINS] = {};
    Index i = 0;
    for (; i + CHAINS * LANES <= pixels; i += CHAINS * LANES)
      UNROLL for (int k = 0; k < CHAINS; ++k) {
        auto at = [=](const Real* plane) { return load(plane + i + k * LANES); };
        plain[k] += a(at), product[k] += a(at) * b(at);
      }
    for (; i < pixels; i += LANES) {
      const FirstLanes<> rest(pixels - i);
      auto at = [&](const Real* plane) { return rest.read(plane + i); };
      const Vector<> value = rest.select(a(at), Vector<>{});
      plain[0] += value, product[0] += value * b(at);
    }
    Real* const sums = lanes.data + 2 * slot * LANES;
    store(sums, load(sums) + factor * ((plain[0] + plain[1]) + (plain[2] + plain[3])));
    store(sums + LANES, load(sums + LANES) + factor * ((product[0] + product[1]) + (product[2] + product[3])));
  }

  std::vector<Totals> totals() const {
    std::vector<Totals> slots(lanes.size / (2 * LANES));
    const Real* sums = lanes.data;
    for (Totals& slot : slots) slot = {total(load(sums)), total(load(sums + LANES))}, sums += 2 * LANES;
    return slots;
  }
};
