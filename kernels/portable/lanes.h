// A thread's place in the grid, shared memory, the block barrier and warp shuffles.
//
// "Wave" is AMD's word for a warp, and the names here use it on every vendor. A lane is one thread
// of a warp. Blocks and grids have one dimension.
#pragma once

#include "kernels/portable/target.h"

namespace opkiln {

// The warp size: 64 on AMD's gfx9, 32 on other GPUs, and 1 on the CPU.
constexpr uint32_t kWaveSize = OPKILN_WAVE_SIZE;

// The number of threads that a block really has, in a kernel that asks for kThreads.
template <uint32_t kThreads>
constexpr uint32_t kBlockSize = OPKILN_ON_CPU ? 1 : kThreads;

// CUDA calls these two blockIdx.x and threadIdx.x.
using vendor::block_index;
using vendor::thread_index;

// The thread's index in its warp, and the warp's index in its block.
OPKILN_DEVICE uint32_t lane_index() { return thread_index() % kWaveSize; }
OPKILN_DEVICE uint32_t wave_index() { return thread_index() / kWaveSize; }

// shared<T>() is the block's one T in shared memory (AMD's LDS), uninitialised. The type identifies
// the variable, so give each use its own type.
using vendor::shared;

// CUDA's __syncthreads(). Every thread of the block must call it, from the same line. The mock
// device checks both.
OPKILN_DEVICE void block_barrier(uint32_t line = __builtin_LINE()) { vendor::block_barrier(line); }

// A butterfly shuffle, like CUDA's __shfl_xor_sync(): returns the `value` of the lane whose index
// is lane_index() ^ mask. Every lane of the warp must call it, from the same line.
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
