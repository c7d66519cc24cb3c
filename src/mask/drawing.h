#pragma once

// Pictures of a block mask.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "flexattn/block_mask.h"

namespace flexattn::mask {

// A grid of cells, each of one block or of several. A cell of several is full or empty only if all
// of them are, so scaling down hides no visible block.
struct Picture {
  struct Axis {
    std::int64_t length = 0;  // In positions.
    std::int64_t step = 1;    // Positions per cell.
    std::int64_t cells = 0;
  };

  Axis q;
  Axis kv;
  std::vector<std::vector<BlockKind>> rows;
  std::vector<std::string> caption;  // The sizes, the counts, and the scale if it is not 1.
};

struct Plane {
  std::int64_t b = 0;
  std::int64_t h = 0;
};

// With at most `max_cells` each way. The plane exists, and lengths are at least 1.
Picture picture_of(const BlockMask& mask, std::int64_t max_cells, Plane plane = {});

std::string draw_text(const Picture& picture);
std::string draw_svg(const Picture& picture, std::string_view title);

}  // namespace flexattn::mask
