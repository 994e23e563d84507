// Shared addresses, stmatrix, and the fence that publishes what it has stored.
#include "tests/mock_device/executor/async_proxy.h"

#include <cstring>
#include <format>

#include "kernels/portable/warpgroup/mock_interface.h"

namespace opkiln::mock {

// The host build has no dynamic shared memory as such, so the first variable asked about is that.
uint32_t AsyncProxy::address_of(const void* pointer) {
  if (memory_.empty()) memory_ = shared_variable_at(pointer);
  const uintptr_t offset = uintptr_t(pointer) - uintptr_t(memory_.data());
  if (offset >= memory_.size()) fail("a pointer is not into the block's dynamic shared memory");
  return kReservedBytes + offset;
}

char* AsyncProxy::chunk_to_store(uint32_t warp, uint32_t address) {
  char* chunk = at(address, kChunkBytes);
  is_unpublished_[address / kChunkBytes] = true;
  stores_[warp].chunks.push_back(address / kChunkBytes);
  stores_[warp].publishers.reset();
  return chunk;
}

void AsyncProxy::publish(uint32_t thread) {
  Stores& stores = stores_[thread / kWarpSize];
  if (!stores.publishers.set(thread % kWarpSize).all()) return;
  for (const uint32_t chunk : stores.chunks) is_unpublished_[chunk] = false;
  stores.chunks.clear();
}

void AsyncProxy::report_outside(uint32_t address) {
  fail(std::format("an access at {:#x} is outside dynamic shared memory", address));
}

void AsyncProxy::report_unpublished(uint32_t address) {
  fail(std::format("a wgmma reads a store at {:#x} that was not published", address));
}

namespace {

struct MatrixStore {
  uint32_t warp, row;
  const uint32_t* words;
};

// Lane 8 * i + j points at row j of matrix i. That row is word i of the four lanes from 4 * j on.
void store(std::span<void* const> lanes) {
  if (lanes.size() != kWarpSize) fail("stmatrix needs a whole wave");
  const auto in = [&](uint32_t lane) { return static_cast<const MatrixStore*>(lanes[lane]); };
  for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
    if (in(lane)->row % kChunkBytes) fail("stmatrix has a misaligned row");
    char* row = of_block<AsyncProxy>().chunk_to_store(in(lane)->warp, in(lane)->row);
    for (uint32_t i = 0; i < 4; ++i) {
      std::memcpy(row + 4 * i, &in(lane % 8 * 4 + i)->words[lane / 8], 4);
    }
  }
}

}  // namespace

uint32_t shared_address(const void* pointer) { return of_block<AsyncProxy>().address_of(pointer); }

void store_matrices(void* row, const uint32_t* words) {
  MatrixStore registers = {current_warp(), shared_address(row), words};
  run_with_wave(store, &registers);
}

void publish_stores() { of_block<AsyncProxy>().publish(current_thread); }

}  // namespace opkiln::mock
