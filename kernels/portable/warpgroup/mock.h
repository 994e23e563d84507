// The instructions of nvidia.h on the mock device, which forward to its executor's models of them.
#pragma once

#include "kernels/portable/warpgroup/mock_interface.h"

namespace opkiln::vendor {

using mock::arrive;
using mock::arrive_expecting;
using mock::begin_products;
using mock::commit_products;
using mock::init_barrier;
using mock::publish_stores;
using mock::shared_address;
using mock::start_bulk_copy;
using mock::store_matrices;
using mock::wait_for_phase;
using mock::warp_barrier;

template <typename T>
OPKILN_DEVICE T& aligned_dynamic_shared() {
  return dynamic_shared<T>();
}

OPKILN_DEVICE bool is_elected() { return thread_index() % OPKILN_WAVE_SIZE == 0; }

// Only one lane runs at a time.
OPKILN_DEVICE uint32_t count_up(uint32_t* counter) { return (*counter)++; }

template <uint32_t kRegisters>
OPKILN_DEVICE void give_up_registers() {}
template <uint32_t kRegisters>
OPKILN_DEVICE void take_registers() {}

template <bool kIsBFloat16, bool kAccumulates, bool kTransposesA, bool kTransposesB, uint32_t kSums>
OPKILN_DEVICE void start_product(float* const (&sums)[kSums], uint64_t a, uint64_t b) {
  mock::start_product(
      {kIsBFloat16, kAccumulates, kTransposesA, kTransposesB, 2 * kSums, sums, nullptr, a, b});
}

template <bool kIsBFloat16, bool kAccumulates, bool kTransposesA, bool kTransposesB, uint32_t kSums>
OPKILN_DEVICE void start_product(float* const (&sums)[kSums], const uint32_t* const (&a)[4],
                                 uint64_t b) {
  mock::start_product({kIsBFloat16, kAccumulates, false, kTransposesB, 2 * kSums, sums, a, 0, b});
}

template <uint32_t kLatest>
OPKILN_DEVICE void finish_products_but() {
  mock::finish_products_but(kLatest);
}

OPKILN_DEVICE void pin(float& /*sum*/) {}

}  // namespace opkiln::vendor
