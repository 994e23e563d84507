// Where a thread is, and how it meets the others. Blocks and grids have one dimension.
#pragma once

#include "kernels/portable/target.h"

namespace opkiln {

// 64 on AMD's gfx9, 32 on other GPUs, and 1 on the CPU.
constexpr uint32_t kWaveSize = OPKILN_WAVE_SIZE;

// The threads that a block really has, in a kernel that asks for kThreads.
template <uint32_t kThreads>
constexpr uint32_t kBlockSize = OPKILN_ON_CPU ? 1 : kThreads;

using vendor::block_index;
using vendor::thread_index;

OPKILN_DEVICE uint32_t lane_index() { return thread_index() % kWaveSize; }
OPKILN_DEVICE uint32_t wave_index() { return thread_index() / kWaveSize; }

// shared<T>() is the block's one T in shared memory, uninitialised. Give each use its own type.
using vendor::shared;

// Every thread of the block must call this, from the same line. The mock device checks both.
OPKILN_DEVICE void block_barrier(uint32_t line = __builtin_LINE()) { vendor::block_barrier(line); }

// Returns the `value` of the lane whose index differs from this one's in the bits of `mask`.
// Every lane of the wave must call this, from the same line.
template <typename T>
OPKILN_DEVICE T shuffle_xor(T value, uint32_t mask, uint32_t line = __builtin_LINE()) {
  struct Words {
    uint32_t each[sizeof(T) / 4];
  } words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.each) word = vendor::shuffle_xor(word, mask, line);
  return bit_cast<T>(words);
}

}  // namespace opkiln
