// The arguments of the passes that run on warpgroups.
#pragma once

#include "kernels/attention/arguments.h"
#include "kernels/portable/warpgroup/tensor_map.h"

namespace opkiln::attention::warpgroups {

// A map has the axes [size, rows, heads, sequences, batches].
//
// A box of a packed sequence must stop at that sequence's end, as the next one may hold NaNs. So
// such a map has kMappedRows rows, and each sequence is read as the last of them. The fourth axis
// steps by rows, to where the sequence really ends. Index kMappedRows of the fifth takes back the
// rows that were skipped: its stride is 2^34 bytes less a row's, and addresses wrap at 2^64.
constexpr uint32_t kMappedRows = 1 << 30;

struct Arguments {
  TensorMap query, key, value, output_grad;
  Attention job;
  // The blocks stay resident, and between them take the places that `job.grid` numbers. Each begins
  // with its own index, and takes any further ones from the counter, which starts at zero.
  uint32_t places, blocks;
  uint32_t* counter;
};

}  // namespace opkiln::attention::warpgroups
