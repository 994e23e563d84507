// What the mock device's executor supplies in place of nvidia.h, which says what each call means.
#pragma once

#include <stdint.h>

#include "kernels/portable/warpgroup/tensor_map.h"

namespace opkiln::mock {

uint32_t shared_address(const void* pointer);
void warp_barrier();

void init_barrier(uint64_t* barrier, uint32_t arrivals);
void arrive(uint64_t* barrier);
void arrive_expecting(uint64_t* barrier, uint32_t bytes);
void wait_for_phase(uint64_t* barrier, uint32_t parity);

void publish_stores();
void start_bulk_copy(void* to, const TensorMap& map, Corner corner, uint64_t* barrier);

// One lane's part in a wgmma of 64 x `columns` x 16.
struct Wgmma {
  bool is_bfloat16, accumulates, transposes_a, transposes_b;
  uint32_t columns;
  float* const* sums;  // The lane's `columns` / 2 registers, in the instruction's order.
  const uint32_t* const* a_registers;  // Four of them, or null if `a` describes A.
  uint64_t a, b;
};

void begin_products();
void start_product(const Wgmma& wgmma);
void commit_products();
void finish_products_but(uint32_t latest);

void store_matrices(void* row, const uint32_t* words);

}  // namespace opkiln::mock
