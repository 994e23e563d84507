// A matrix of 16-bit elements in shared memory (LDS), laid out to avoid bank conflicts.
//
// Shared memory serves 128 bytes at a time, as eight chunks of 16 in different banks. An operand's
// eight lanes read the same chunk of eight rows, which in a plain layout would all share a bank. So
// a chunk's place within its 128 bytes is XORed with its row. Unlike padding, that takes no room.
#pragma once

#include "kernels/portable/vector.h"

namespace opkiln::tile {

constexpr uint32_t kChunk = 8;  // The elements in 16 bytes.

// The elements travel as words, two in each. Clang would take a vector of 16-bit elements apart,
// and not always put it together again for free.
template <uint32_t kElements>
using Words = Vector<uint32_t, kElements / 2>;

template <uint32_t kElements, typename T>
OPKILN_DEVICE Words<kElements> load_words(const T* address) {
  static_assert(sizeof(T) == 2);
  return opkiln::load<kElements / 2>(reinterpret_cast<const uint32_t*>(address));
}

struct Position {
  uint32_t y, x;
};

// kWidth is a power of two. A matrix that kIsWrittenAcross is a transpose, whose neighbouring lanes
// write to every eighth row.
template <uint32_t kHeight, uint32_t kWidth, bool kIsWrittenAcross = false>
class alignas(128) Swizzled {
 public:
  // Returns the word at the sum of three positions, which have no bit in common. The offset is
  // linear over XOR, so most of `constant` becomes an instruction's immediate, and an unrolled loop
  // needs few registers for its addresses.
  OPKILN_DEVICE uint32_t* at(Position constant, Position of_lane, Position of_warp = {}) {
    const uint32_t corner = offset(constant),
                   own = vendor::keep_in_loop(offset(of_lane) ^ offset(of_warp));
    return reinterpret_cast<uint32_t*>(bytes_ + (own ^ corner % kLineBytes) +
                                       (corner & -kLineBytes));
  }
  OPKILN_DEVICE const uint32_t* at(Position constant, Position of_lane,
                                   Position of_warp = {}) const {
    return const_cast<Swizzled*>(this)->at(constant, of_lane, of_warp);
  }

 private:
  static constexpr uint32_t kLine = 8 * kChunk, kLineBytes = 2 * kLine;
  static constexpr uint32_t kChunksInRow = (kWidth < kLine ? kWidth : kLine) / kChunk;

  OPKILN_DEVICE static uint32_t offset(Position position) {
    const auto [y, x] = position;
    // On gfx11, eight neighbouring lanes have rows 0 to 3 and 8 to 11.
    const uint32_t rank = OPKILN_HAS_WMMA_GFX11 ? y ^ (y >> 1 & 4) : y;
    const uint32_t twist =
        rank / (8 / kChunksInRow) % kChunksInRow ^ (kIsWrittenAcross ? y / 8 % 8 : 0);
    return (y * kWidth + x) * 2 ^ twist * kChunk * 2;
  }

  char bytes_[2 * kHeight * kWidth];
};

}  // namespace opkiln::tile
