#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// A mask may have this dtype, as well as those of rows/arguments.h. False hides a position.
constexpr uint32_t kBoolean = 3;

// A dense row of numbers for each sequence and head. Strides are in elements, and may be zero.
struct PerHeadArray {
  const void* address;  // Null, if it is absent.
  uint64_t sequence_stride, head_stride;
  uint32_t dtype;
};

struct Decode {
  const void* token;  // For each sequence, all its query heads, then the keys, then the values.
  void* output;       // [sequences, heads, head_size]
  // [sequences, key_heads, capacity, padded_size], with zeros for padding.
  void *keys, *values;
  uint64_t head_stride;         // capacity * padded_size
  PerHeadArray mask;            // Added to the scores, by position.
  PerHeadArray cosines, sines;  // By pair of columns.
  uint32_t heads, key_heads;
  uint32_t head_size, padded_size;
  uint32_t lanes;        // That share a key: a power of two, with eight columns for each.
  uint32_t first, past;  // The token sees the positions from `first` on, and is stored at `past`.
  uint32_t pairs;        // Of columns that are rotated.
  uint32_t is_interleaved;  // A pair is neighbours, and not `pairs` apart.
  float scale;
};

}  // namespace opkiln
