// The arguments of the kernels in rope.cu. Strides count elements.
#pragma once

#include <stdint.h>

namespace opkiln {

// The queries or the keys. The output is a contiguous [batch, tokens, heads, size].
struct RopeHeads {
  const void* input;
  void* output;
  uint64_t batch_stride, token_stride, head_stride, column_stride;
  uint32_t heads;
  uint32_t teams;  // A team of threads takes every head whose index leaves its own, modulo this.
};

// The cosines or the sines, with a dense row for each token.
struct RopeTable {
  const void* address;
  uint64_t batch_stride, token_stride;
};

struct Rope {
  RopeHeads query, key;
  RopeTable cosines, sines;
  uint32_t threads;  // Those of the grid that have work.
  uint32_t threads_in_team;
  uint32_t tokens, size;
  uint32_t pairs;           // The first 2 * pairs columns rotate, and the others are copied.
  uint32_t is_interleaved;  // A pair is two neighbours, and not `pairs` apart.
  uint32_t is_by_column;    // A table has an entry for each column, and not one for each pair.
  uint32_t is_transposed;   // The transpose of the rotation gives the backward pass.
};

}  // namespace opkiln
