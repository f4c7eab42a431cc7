// Which planes each filter reads, in blocks that are small enough to be padded into the first-level cache.
#pragma once
#include "window.h"

struct Link { Index plane, filter; };
using Links = std::vector<Link>;  // whose correlations add up to one output

// All the columns of one height that add to each output of a block.
struct Sweep {
  struct Place { Index value, weight; };  // of a column's first tap, among the block's planes and among all the filters

  Index taps, gap, weight_step;
  std::vector<std::vector<Place>> outputs;
};
using Sweeps = std::vector<Sweep>;

struct Block {
  Index first;                 // output
  std::vector<Index> planes;   // to pad
  std::vector<Links> outputs;  // here a link's `plane` is a place in `planes`
  std::vector<Sweeps> sweeps;  // for each footprint

  Index size() const { return outputs.size(); }
};

struct Wiring {
  std::vector<Block> blocks;
  Index most_planes = 0, most_outputs = 0;  // in any block

  Wiring() = default;

  // `padded_size` is that of one channel.
  Wiring(const std::vector<Links>& outputs, const Window& window, const std::vector<Footprint>& footprints,
         Index padded_size) {
    constexpr Index BLOCK_BYTES = 12 << 10;
    const size_t room = std::max<Index>(BLOCK_BYTES / (window.phases * window.plane * sizeof(Real)), 1);
    for (size_t output = 0; output < outputs.size(); ++output) {
      if (blocks.empty() || (blocks.back().planes.size() >= room && !has_all(blocks.back(), outputs[output])))
        blocks.push_back({Index(output), {}, {}, {}});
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
    for (Block& block : blocks)
      for (const Footprint& footprint : footprints)
        block.sweeps.push_back(sweeps_of(block, footprint, padded_size, window.area));
  }

 private:
  static size_t find(const Block& block, Index plane) {
    return std::find(block.planes.begin(), block.planes.end(), plane) - block.planes.begin();
  }

  static bool has_all(const Block& block, const Links& links) {
    auto is_padded = [&](Link link) { return find(block, link.plane) < block.planes.size(); };
    return std::all_of(links.begin(), links.end(), is_padded);
  }

  static Sweeps sweeps_of(const Block& block, const Footprint& footprint, Index padded_size, Index area) {
    Sweeps sweeps;
    for (const Columns& columns : footprint.columns) {
      sweeps.push_back({columns.taps, columns.gap, columns.weight_step, {}});
      for (const Links& links : block.outputs) {
        auto& places = sweeps.back().outputs.emplace_back();
        places.reserve(links.size() * columns.tops.size());
        for (const Link link : links)
          for (const Tap top : columns.tops)
            places.push_back({link.plane * padded_size + top.offset, link.filter * area + top.number});
      }
    }
    return sweeps;
  }
};
