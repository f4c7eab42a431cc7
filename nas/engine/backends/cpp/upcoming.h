// Prefetching. Loops that are busy multiplying fetch what later ones will need, which hides the wait for memory.
#pragma once
#include <limits>

#include "planes.h"

// Some planes of every image, which a pass reads or writes once.
struct Stream {
  Batch batch;
  Index channels, pixels;
};

// The order in which a stage takes the images.
struct Visits {
  Index at_once, direction;  // which is 1, or -1 for single images
};

// Walks through some streams image by image, ahead of a pass and at the pace of its arithmetic.
// That must be reported in small steps: a burst of prefetches would itself wait for memory.
class Upcoming {
  static constexpr Index CHUNK = 4 * LINE;                       // is fetched at once
  static constexpr Index LONGEST_LEAD = (256 << 10) / sizeof(Real);  // half of a small second-level cache
  static constexpr Index NEVER = std::numeric_limits<Index>::min();

  struct Span {
    const Real *origin, *upcoming;  // in the first image, and in the next to be fetched
    Index size, image_step;
  };
  std::vector<Span> spans;
  Index lead_images = 0, lead_spans = 0, lead_offset = 0;  // they add up
  Index price = 0, credit = NEVER;                         // in multiply-adds
  Index direction = 1;
  Span* span = nullptr;
  const Real *next = nullptr, *end = nullptr;

  INLINE void enter(Span* entered) {
    span = entered, next = span->upcoming, end = next + span->size;
    span->upcoming += direction * span->image_step;
  }

 public:
  Upcoming() = default;

  // The streams are in the order of their use. `work` is an image's multiply-adds.
  Upcoming(const std::vector<Stream>& streams, const Visits& visits, Index work) : direction(visits.direction) {
    Index size = 0;
    for (const auto& [batch, channels, pixels] : streams) {
      auto is_same = [first = batch.data](const Span& other) { return other.origin == first; };
      if (std::any_of(spans.begin(), spans.end(), is_same)) continue;
      const Index joined = batch.pitch - pixels < LANES ? channels : 1;  // planes without gaps make one span
      for (Index c = 0; c < channels; c += joined) {
        spans.push_back({batch[0][c], nullptr, round_up((joined - 1) * batch.pitch + pixels, CHUNK), batch.image_step});
        size += spans.back().size;
      }
    }
    price = divide_up(work * CHUNK, size);
    const Index lead = std::min(visits.at_once * size, LONGEST_LEAD);
    lead_images = lead / size, lead_offset = lead % size;
    while (lead_offset >= spans[lead_spans].size) lead_offset -= spans[lead_spans++].size;
  }

  // The pass is about to begin `image`, and has `remaining` ones to go with that.
  void start(Index image, Index remaining) {
    for (Index i = 0; i < Index(spans.size()); ++i)
      spans[i].upcoming =
          spans[i].origin + (image + direction * (lead_images + (i < lead_spans))) * spans[i].image_step;
    enter(&spans[lead_spans]);
    next += lead_offset, credit = lead_images < remaining ? 0 : NEVER;
  }

  INLINE void keep_up(Index work) {
    Index left = credit + work;
    for (; left > 0; left -= price) {
      if (__builtin_expect(next >= end, false)) enter(span == &spans.back() ? spans.data() : span + 1);
      UNROLL for (Index i = 0; i < CHUNK; i += LINE) prefetch(next + i);
      next += CHUNK;
    }
    credit = left;
  }
};
