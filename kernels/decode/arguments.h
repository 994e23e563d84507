// The arguments of the kernels in decode.cu. python/opkiln/ops/_decode/kernels.py fills them in.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// A mask may have this dtype, as well as those of kernels/rows/arguments.h. False hides a position.
constexpr uint32_t kBoolean = 3;

// A contiguous row of numbers for each sequence and head. Strides are in elements, and a stride of
// zero broadcasts.
struct PerHeadArray {
  const void* address;  // It is null if the array is absent.
  uint64_t sequence_stride, head_stride;
  uint32_t dtype;
};

struct Decode {
  // The new token's fused QKV: for each sequence, all its query heads, then its keys, then its
  // values.
  const void* token;
  void* output;  // [sequences, heads, head_size]
  // The KV cache. Each is [sequences, key_heads, capacity, padded_size], with zeros for padding.
  void *keys, *values;
  uint64_t head_stride;             // capacity * padded_size
  PerHeadArray mask;                // An additive bias on the scores, indexed by position.
  PerHeadArray cosines, sines;      // RoPE's factors for the new token, indexed by pair of columns.
  uint32_t heads, key_heads;        // Under GQA, heads / key_heads query heads share a KV head.
  uint32_t head_size, padded_size;  // The cache pads each head to a multiple of 8.
  // The threads that share one key: a power of two, each of which takes eight columns.
  uint32_t lanes;
  // The token attends to the positions from `first` to `past`, and is itself stored at `past`.
  uint32_t first, past;
  uint32_t pairs;  // RoPE rotates this many pairs of columns, and leaves the rest.
  // If set, a pair is two neighbouring columns (GPT-J's RoPE). If not, they are `pairs` apart
  // (GPT-NeoX's).
  uint32_t is_interleaved;
  float scale;  // The factor of the scores, query . key.
};

}  // namespace opkiln
