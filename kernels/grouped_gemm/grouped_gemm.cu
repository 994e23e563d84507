// A grouped GEMM, in which each run of rows has weights of its own, as a mixture's experts do:
//
//   output[i] = function(input[i] * weights[g] + bias[g]),  for ends[g - 1] <= i < ends[g]
//
// One launch serves all the groups, and the host never learns their sizes. Each sum belongs to one
// lane, which adds its terms in order, so results are bitwise deterministic.
//
//   tiling.h     the shapes of the blocks
//   place.h      which of them a block is
//   operands.h   how it stages the input and the weights
//   main_loop.h  the products
//   ring_loop.h  the same, with a deeper pipeline
//   epilogue.h   the bias, the activation and the stores
#include "kernels/grouped_gemm/epilogue.h"
#include "kernels/grouped_gemm/main_loop.h"
#include "kernels/grouped_gemm/tiling.h"
#include "kernels/portable/uniform.h"
#if OPKILN_HAS_ASYNC_COPY
#include "kernels/grouped_gemm/ring_loop.h"
#endif

namespace opkiln::grouped {

template <typename V>
using Memory = Vector<Stage<V>, V::kStages>;

template <typename V>
OPKILN_DEVICE void multiply(const GroupedGemm& job) {
  const Place place = uniform(place_of_block<V>(job));
  if (place.height == 0) return;
  Sums<V> sums = {};
  add_products<V>(sums, dynamic_shared<Memory<V>>(), Stream<V>(job, place),
                  ceil_div(job.depth, V::kStep));
  finish<V>(job, place, sums);
}

#define OPKILN_GROUPED_KERNEL(name, ...)                                          \
  using name##_variant = Variant<__VA_ARGS__>;                                    \
  OPKILN_GEOMETRY(name, rows_in_block, name##_variant::kRows)                     \
  OPKILN_GEOMETRY(name, columns_in_block, name##_variant::kColumns)               \
  OPKILN_TUNED_KERNEL(name, name##_variant::kThreads, name##_variant::kOccupancy, \
                      Memory<name##_variant>, GroupedGemm) {                      \
    multiply<name##_variant>(arguments);                                          \
  }

#define OPKILN_GROUPED_KERNELS(dtype, T)                         \
  OPKILN_GROUPED_KERNEL(grouped_gemm_short_##dtype, T, kShort)   \
  OPKILN_GROUPED_KERNEL(grouped_gemm_medium_##dtype, T, kMedium) \
  OPKILN_GROUPED_KERNEL(grouped_gemm_tall_##dtype, T, kTall)

OPKILN_GROUPED_KERNELS(float16, Half)
OPKILN_GROUPED_KERNELS(bfloat16, BFloat16)

}  // namespace opkiln::grouped
