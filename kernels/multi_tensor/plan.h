// Packs tensors into the tables of as few launches as will hold them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/multi_tensor/table.h"

namespace opkiln::multi_tensor {

// The operands of one parameter: dense tensors of one size and layout.
struct Operands {
  char* addresses[kMaxOperands];  // Null where unused.
  float* step_count;
  uint64_t size;
  Origin origin;
};

// Parameters whose operands have the same dtypes.
struct Tensors {
  std::span<const Operands> rows;
  uint32_t element_bytes[kMaxOperands];  // Zero where unused.
  // Unless this is zero, the last operand holds the scales of each group of so many elements.
  uint32_t group_size = 0;
};

// HIP counts a launch's threads in 32 bits, and silently wraps in some releases.
constexpr uint32_t kMaxBlocks = UINT32_MAX / kThreads;
// Kernels index a row in 32 bits, with room to run past its end, so a larger tensor takes several
// rows. Each cut falls between whole tiles, which keeps the alignment.
constexpr uint64_t kMaxRowSize = uint64_t{1} << 31;
static_assert(kMaxRowSize % kCpuTileSize == 0 && kMaxRowSize / kUpdateTileSize <= kMaxBlocks);

constexpr uint64_t count_tiles(uint64_t size, uint32_t tile_size) {
  return (size + tile_size - 1) / tile_size;
}

// Puts every element of every tensor in exactly one row. Empty tensors get none.
class Planner {
 public:
  Planner(const Tensors& tensors, uint32_t tile_size)
      : remaining_(tensors), tile_size_(tile_size) {}

  // Writes the next launch's rows and returns its number of blocks, or 0 when all is done.
  uint32_t fill(TensorTable& table) {
    table.row_count = 0;
    uint32_t blocks = 0;
    while (!remaining_.rows.empty() && table.row_count < TensorTable::kMaxRows) {
      const Operands& operands = remaining_.rows.front();
      const auto size = static_cast<uint32_t>(std::min(operands.size - done_, kMaxRowSize));
      const uint64_t tiles = count_tiles(size, tile_size_);
      if (size == 0) {
        remaining_.rows = remaining_.rows.subspan(1);
        done_ = 0;
        continue;
      }
      if (tiles > kMaxBlocks - blocks) break;

      TableRow& row = table.rows[table.row_count++];
      for (uint32_t i = 0; i < kMaxOperands; ++i) {
        const bool is_scales = i == kScalesOperand && remaining_.group_size != 0;
        const uint64_t skipped = is_scales ? done_ / remaining_.group_size * kScalesInGroup : done_;
        row.operands[i] = operands.addresses[i] + skipped * remaining_.element_bytes[i];
      }
      row.step_count = operands.step_count;
      row.size = size;
      row.first_block = blocks;
      row.origin = operands.origin;
      row.origin.first_index += done_;
      blocks += tiles;
      done_ += size;
    }
    return blocks;
  }

 private:
  Tensors remaining_;
  uint32_t tile_size_;
  uint64_t done_ = 0;  // Elements of the first remaining tensor that earlier rows hold.
};

}  // namespace opkiln::multi_tensor
