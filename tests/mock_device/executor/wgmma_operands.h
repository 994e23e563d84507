// A wgmma's operands and arithmetic, for one warp's 16 rows. wgmma.cc decides when they are read.
#pragma once

#include <cstdint>
#include <span>

namespace opkiln::mock::wgmma {

constexpr uint32_t kRows = 16, kDepth = 16, kMostColumns = 256;

// Eight 16-bit elements.
struct Chunk {
  Chunk() {}  // A vector of them need not be zeroed.
  uint16_t elements[8];
};

// Some rows of A, or columns of B, of a matrix in shared memory.
struct Lines {
  uint64_t descriptor;
  bool is_mn_major;  // Whether its chunks run across the lines, and not along k.
  uint32_t first, count;

  uint32_t chunks() const { return count * kDepth / 8; }

  // Copies them without the swizzle: as [k][line] if they are MN-major, and otherwise as [line][k].
  void read(Chunk* to) const;
};

struct Operand {
  const Chunk* chunks;  // They are laid out as Lines::read() leaves them.
  bool is_mn_major;
};

struct Column {
  float rows[kRows];
};

void multiply_add(bool is_bfloat16, Operand a, Operand b, std::span<Column> sums);

}  // namespace opkiln::mock::wgmma
