// The main loop from Ampere on, with a ring of stages that cp.async fills several steps ahead.
//
// A tall block's sums leave registers for only two warps on each scheduler, which is too few to
// hide a wait. So a warp also reads each 16 of the depth from shared memory while it multiplies the
// 16 before, even across a step's barrier, and the tensor cores have work on both sides of that.
#pragma once

#include "kernels/grouped_gemm/operands.h"
#include "kernels/portable/async/copy_groups.h"

namespace opkiln::grouped {

// A warp's operands for 16 of the depth.
template <typename V>
struct Fragments {
  Vector<tile::Left<typename V::T>, V::kM> lefts;
  Vector<tile::Right<typename V::T>, V::kN> rights;

  OPKILN_DEVICE Fragments(const Stage<V>& stage, uint32_t k) {
#pragma unroll
    for (uint32_t m = 0; m < V::kM; ++m) lefts[m] = stage.left().template slice<true, 1>(m, k)[0];
#pragma unroll
    for (uint32_t n = 0; n < V::kN; ++n)
      rights[n] = stage.right().template slice<false, 1>(n, k)[0];
  }

  OPKILN_DEVICE void add_to(Sums<V>& sums) const {
#pragma unroll
    for (uint32_t n = 0; n < V::kN; ++n) {
#pragma unroll
      for (uint32_t m = 0; m < V::kM; ++m) tile::multiply_add(sums[m][n], lefts[m], rights[n]);
    }
  }
};

// Takes what add_products() in main_loop.h does. Each step commits one group of copies, even if
// that is empty, so the stage that is needed next is always the same number of groups back.
template <typename V>
  requires(V::kStages > 2)
OPKILN_DEVICE void add_products(Sums<V>& sums, Vector<Stage<V>, V::kStages>& stages,
                                const Stream<V>& stream, uint32_t steps) {
  constexpr uint32_t kAhead = V::kStages - 1;
  static_assert(V::kK > 2, "a step's copies start before its barrier");
#pragma unroll
  for (uint32_t step = 0; step < kAhead; ++step) {
    if (step < steps) stream.fetch(stages[step], step * V::kStep);
    commit_copies();
  }
  finish_groups_but<kAhead - 1>();
  block_barrier();

  uint32_t reading = 0, filling = kAhead;
  Fragments<V> current(stages[0], 0);
#pragma unroll 1
  for (uint32_t step = 0; step < steps; ++step) {
    const uint32_t later = step + kAhead;
#pragma unroll
    for (uint32_t k = 0; k < V::kK; ++k) {
      if (k == V::kK - 1) {
        finish_groups_but<kAhead - 1>();
        block_barrier();  // The next stage has arrived, and every warp has read all of this one.
        filling = reading;
        reading = reading == kAhead ? 0 : reading + 1;
      }
      // After the last step, these come from a stale stage and are not used.
      const Fragments<V> next(stages[reading], (k + 1) % V::kK);
      // In two short runs, the copies are predicated and spread among the products. One long run
      // would be a branch, during which the tensor cores would stand idle.
      if (k == 0 && later < steps) stream.fetch_weights(stages[filling], later * V::kStep);
      if (k == 1 && later < steps) stream.fetch_input(stages[filling], later * V::kStep);
      if (k == 1) commit_copies();
      current.add_to(sums);
      current = next;
    }
  }
}

}  // namespace opkiln::grouped
