// The kernels that run on Hopper's warpgroups. Each does the work of the portable one whose name it
// shares, with the same places, scores, softmax and epilogues. Only the main loop is their own:
//
//   tiling.h    the tile shapes                    forward.h     the forward pass
//   feed.h      the rings in shared memory         backward.h    the gradients of the operands
//   producer.h  the warp that starts the copies    exchange.h    the queries' gradient, if fused
//   arguments.h the tensor maps                    pair_grads.h  a pair bias's gradient
#pragma once

#include "kernels/attention/warpgroups/backward.h"
#include "kernels/attention/warpgroups/forward.h"
#include "kernels/attention/warpgroups/pair_grads.h"

namespace opkiln::attention::warpgroups {

#define OPKILN_BY_WARPGROUPS(name, Algorithm, ...)                                \
  using name##_variant = Variant<__VA_ARGS__>;                                    \
  OPKILN_GEOMETRY(name, panel, name##_variant::kPanel)                            \
  OPKILN_GEOMETRY(name, step, name##_variant::kStep)                              \
  OPKILN_GEOMETRY(name, parts, 1)                                                 \
  OPKILN_GEOMETRY(name, box_columns, Feed<name##_variant>::Stage::kBoxColumns)    \
  OPKILN_GEOMETRY(name, is_by_key, name##_variant::kIsByKey)                      \
  OPKILN_GEOMETRY(name, mapped_rows, kMappedRows)                                 \
  OPKILN_GEOMETRY(name, has_only_biases, name##_variant::kHasOnlyBiases)          \
  OPKILN_GEOMETRY(name, resident_blocks, name##_variant::kBlocks)                 \
  OPKILN_TUNED_KERNEL(name, name##_variant::kThreads, name##_variant::kOccupancy, \
                      Algorithm<name##_variant>, Arguments) {                     \
    vendor::aligned_dynamic_shared<Algorithm<name##_variant>>().run(arguments);   \
  }

#define OPKILN_IN_BOTH_DTYPES(name, Algorithm, pass, size, ...)                                 \
  OPKILN_BY_WARPGROUPS(attention_warpgroup_##name##_float16_##size, Algorithm, Half, pass,      \
                       size __VA_OPT__(, ) __VA_ARGS__)                                         \
  OPKILN_BY_WARPGROUPS(attention_warpgroup_##name##_bfloat16_##size, Algorithm, BFloat16, pass, \
                       size __VA_OPT__(, ) __VA_ARGS__)

#define OPKILN_WITH_FEATURES(size)                                  \
  OPKILN_IN_BOTH_DTYPES(forward, Forward, kForward, size)           \
  OPKILN_IN_BOTH_DTYPES(query_grads, QueryGrads, kQueryGrads, size) \
  OPKILN_IN_BOTH_DTYPES(key_grads, KeyGrads, kKeyGrads, size)

#define OPKILN_WITHOUT_FEATURES(size)                                            \
  OPKILN_IN_BOTH_DTYPES(plain_forward, Forward, kPlainForward, size)             \
  OPKILN_IN_BOTH_DTYPES(sparse_forward, Forward, kSparseForward, size)           \
  OPKILN_IN_BOTH_DTYPES(sparse_query_grads, QueryGrads, kSparseQueryGrads, size) \
  OPKILN_IN_BOTH_DTYPES(sparse_key_grads, KeyGrads, kSparseKeyGrads, size)       \
  OPKILN_IN_BOTH_DTYPES(fused_grads, KeyGrads, kPlainGrads, size)

OPKILN_WITH_FEATURES(32)
OPKILN_WITH_FEATURES(64)
OPKILN_WITH_FEATURES(128)
OPKILN_WITHOUT_FEATURES(64)
OPKILN_WITHOUT_FEATURES(128)
OPKILN_IN_BOTH_DTYPES(tall_forward, Forward, kPlainForward, 64, kTallForward)
OPKILN_IN_BOTH_DTYPES(pair_grads, PairGrads, kPairGrads, 32)

}  // namespace opkiln::attention::warpgroups
