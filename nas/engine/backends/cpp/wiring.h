// Which planes each filter reads, in blocks that are small enough to be padded into the first-level cache.
#pragma once
#include <vector>

#include "vectors.h"

struct Link { Index plane, filter; };
using Links = std::vector<Link>;  // whose correlations add up to one output

struct Block {
  Index first;                 // output
  std::vector<Index> planes;   // to pad
  std::vector<Links> outputs;  // here a link's `plane` is a place in `planes`

  Index size() const { return outputs.size(); }
};

struct Wiring {
  std::vector<Block> blocks;
  Index most_planes = 0, most_outputs = 0;  // in any block

  Wiring() = default;

  Wiring(const std::vector<Links>& outputs, Index padded_size) {
    constexpr Index BLOCK_BYTES = 12 << 10;
    const size_t room = std::max<Index>(BLOCK_BYTES / (padded_size * sizeof(Real)), 1);
    for (size_t output = 0; output < outputs.size(); ++output) {
      if (blocks.empty() || (blocks.back().planes.size() >= room && !has_all(blocks.back(), outputs[output])))
        blocks.push_back({Index(output), {}, {}});
      Block& block = blocks.back();
      block.outputs.push_back(outputs[output]);
      for (Link& link : block.outputs.back()) {
        const size_t place = find(block, link.plane);
        if (place == block.planes.size()) block.planes.push_back(link.plane);
        link.plane = place;
      }
      most_planes = std::max<Index>(most_planes, block.planes.size());
      most_outputs = std::max(most_outputs, block.size());
    }
  }

 private:
  static size_t find(const Block& block, Index plane) {
    return std::find(block.planes.begin(), block.planes.end(), plane) - block.planes.begin();
  }

  static bool has_all(const Block& block, const Links& links) {
    auto is_padded = [&](Link link) { return find(block, link.plane) < block.planes.size(); };
    return std::all_of(links.begin(), links.end(), is_padded);
  }
};
