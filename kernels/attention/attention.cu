// Fused attention, forward and backward:
//
//   output = dropout(softmax(cap(query * transpose(key) * scale) + biases)) * value
//
// This is FlashAttention-2's algorithm, which never stores the scores. A block takes a panel of
// their rows, and streams the other operands through shared memory (LDS). To read it, begin at
// forward.h:
//
//   tiling.h     the tile shapes             place.h     which block takes which rows
//   walk.h       the main loop               band.h      causal masks and windows
//   streams.h    what the loop stages        tensors.h   rows in global memory
//   products.h   the two GEMMs               scores.h    soft caps, biases, masks and dropout
//   cache.h      KV caches                   backward/   the gradients
//   warpgroups/  Hopper's own main loop
//
// The general passes have every feature, each behind a branch. From Ampere on, NVIDIA's GPUs also
// have plain passes for the commonest heads, whose registers hold larger tiles instead.
#include "kernels/attention/backward/add_up.h"
#include "kernels/attention/backward/pair_grads.h"
#include "kernels/attention/cache.h"
#if OPKILN_HAS_ASYNC_COPY
#include "kernels/attention/backward/fused.h"
#endif
#if OPKILN_HAS_WGMMA
#include "kernels/attention/warpgroups/kernels.h"
#endif

namespace opkiln::attention {

#define OPKILN_PASS(name, Algorithm, pass, T, head_size)                          \
  using name##_variant = Variant<T, pass, head_size>;                             \
  OPKILN_GEOMETRY(name, panel, name##_variant::kPanel)                            \
  OPKILN_GEOMETRY(name, step, name##_variant::kStep)                              \
  OPKILN_GEOMETRY(name, parts, name##_variant::kParts)                            \
  OPKILN_TUNED_KERNEL(name, name##_variant::kThreads, name##_variant::kOccupancy, \
                      Algorithm<name##_variant>, Attention) {                     \
    dynamic_shared<Algorithm<name##_variant>>().run(arguments);                   \
  }

#define OPKILN_GENERAL(dtype, T, size)                                                  \
  OPKILN_PASS(attention_forward_##dtype##_##size, Forward, kForward, T, size)           \
  OPKILN_PASS(attention_query_grads_##dtype##_##size, QueryGrads, kQueryGrads, T, size) \
  OPKILN_PASS(attention_key_grads_##dtype##_##size, KeyGrads, kKeyGrads, T, size)

#define OPKILN_CACHED(dtype, T, size) \
  OPKILN_PASS(attention_cached_forward_##dtype##_##size, Forward, kCachedForward, T, size)

#if OPKILN_HAS_ASYNC_COPY
#define OPKILN_AROUND_FUSED(name, function, Fused)               \
  OPKILN_GEOMETRY(name, panel, kStretch)                         \
  OPKILN_GEOMETRY(name, parts, 1)                                \
  OPKILN_KERNEL(name, QueryPanels<Fused>::kThreads, Attention) { \
    function<QueryPanels<Fused>>(arguments);                     \
  }
#define OPKILN_PLAIN(dtype, T, size)                                                       \
  OPKILN_PASS(attention_plain_forward_##dtype##_##size, Forward, kPlainForward, T, size)   \
  OPKILN_PASS(attention_sparse_forward_##dtype##_##size, Forward, kSparseForward, T, size) \
  OPKILN_PASS(attention_fused_grads_##dtype##_##size, FusedGrads, kPlainGrads, T, size)    \
  OPKILN_AROUND_FUSED(attention_start_sums_##dtype##_##size, start_query_sums,             \
                      attention_fused_grads_##dtype##_##size##_variant)                    \
  OPKILN_AROUND_FUSED(attention_round_sums_##dtype##_##size, round_query_sums,             \
                      attention_fused_grads_##dtype##_##size##_variant)
#define OPKILN_SPARSE_GRADS(dtype, T, size)                                                    \
  OPKILN_PASS(attention_sparse_query_grads_##dtype##_##size, QueryGrads, kSparseQueryGrads, T, \
              size)                                                                            \
  OPKILN_PASS(attention_sparse_key_grads_##dtype##_##size, KeyGrads, kSparseKeyGrads, T, size)
#else
#define OPKILN_PLAIN(dtype, T, size)
#define OPKILN_SPARSE_GRADS(dtype, T, size)
#endif

#define OPKILN_DTYPE(dtype, T)                                                                \
  OPKILN_GENERAL(dtype, T, 16)                                                                \
  OPKILN_GENERAL(dtype, T, 32)                                                                \
  OPKILN_GENERAL(dtype, T, 64)                                                                \
  OPKILN_GENERAL(dtype, T, 128)                                                               \
  OPKILN_GENERAL(dtype, T, 256)                                                               \
  OPKILN_CACHED(dtype, T, 64)                                                                 \
  OPKILN_CACHED(dtype, T, 128)                                                                \
  OPKILN_CACHED(dtype, T, 256)                                                                \
  OPKILN_PLAIN(dtype, T, 64)                                                                  \
  OPKILN_PLAIN(dtype, T, 128)                                                                 \
  OPKILN_SPARSE_GRADS(dtype, T, 64)                                                           \
  OPKILN_PASS(attention_pair_grads_##dtype##_16, PairGrads, kPairGrads, T, 16)                \
  OPKILN_PASS(attention_pair_grads_##dtype##_32, PairGrads, kPairGrads, T, 32)                \
  OPKILN_PASS(attention_pair_grads_##dtype##_64, PairGrads, kPairGrads, T, 64)                \
  OPKILN_GEOMETRY(attention_combine_##dtype, columns_in_block,                                \
                  kCacheThreads / kCombiners * tile::kChunk)                                  \
  OPKILN_KERNEL(attention_combine_##dtype, kCacheThreads, Combine) { combine<T>(arguments); } \
  OPKILN_GEOMETRY(attention_append_##dtype, heads_in_block, kCacheThreads / kWaveSize)        \
  OPKILN_KERNEL(attention_append_##dtype, kCacheThreads, Append) { append<T>(arguments); }

OPKILN_DTYPE(float16, Half)
OPKILN_DTYPE(bfloat16, BFloat16)

OPKILN_GEOMETRY(attention_arrange, stretch, kStretch)
OPKILN_GEOMETRY(attention_arrange, lists_in_block, kStretchTiles)
OPKILN_KERNEL(attention_arrange, kArrangers, Arrange) { arrange(arguments); }

OPKILN_GEOMETRY(attention_add_up, totals_in_block, kTotalsInBlock)
OPKILN_KERNEL(attention_add_up, kAdders, AddUp) { add_up(arguments); }

}  // namespace opkiln::attention
