// Dynamic shared memory as the copy engine and the tensor cores see it: by 32-bit addresses, and
// without the stores that their threads have not published.
#pragma once

#include <bitset>
#include <cstdint>

#include "tests/mock_device/executor/block.h"
#include "tests/mock_device/executor/wave.h"

namespace opkiln::mock {

// A swizzle permutes pieces of this size.
constexpr uint32_t kChunkBytes = 16;

// Within a span of 64 or 128 bytes, the bits of the address from 7 on flip those from 4 on.
inline uint32_t swizzled(uint32_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - kChunkBytes));
}

class AsyncProxy : public BlockState {
 public:
  uint32_t address_of(const void* pointer);

  char* at(uint32_t address, uint32_t bytes) const {
    if (uint64_t{address - kReservedBytes} + bytes > memory_.size()) report_outside(address);
    return memory_.data() + (address - kReservedBytes);
  }

  const char* published_chunk(uint32_t address) const {
    const char* chunk = at(address, kChunkBytes);
    if (is_unpublished_[address / kChunkBytes]) report_unpublished(address);
    return chunk;
  }

  // Returns the chunk for the warp to write. All its lanes must publish before anyone reads it.
  char* chunk_to_store(uint32_t warp, uint32_t address);
  void publish(uint32_t thread);

 private:
  static constexpr uint32_t kReservedBytes = 1024, kAddresses = 256 << 10;

  struct Stores {
    std::vector<uint32_t> chunks;
    std::bitset<kWarpSize> publishers;
  };

  [[noreturn]] static void report_outside(uint32_t address);
  [[noreturn]] static void report_unpublished(uint32_t address);

  std::span<char> memory_;
  std::bitset<kAddresses / kChunkBytes> is_unpublished_;
  Stores stores_[kMostWarps];
};

}  // namespace opkiln::mock
