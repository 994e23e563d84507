// The arguments of the kernels in moe.cu.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln::moe {

// A padding token's expert, offset and slot. It is -1 in an int32 tensor.
constexpr uint32_t kUnassigned = ~0u;

// A choice is one of a token's top-k experts. The arrays of choices are [tokens, top_k].
struct Routing {
  uint32_t* counts;       // [experts]: how many choices each expert has.
  uint32_t* assignments;  // The expert of each choice.
  uint32_t* offsets;      // The place of each choice among those of its expert.
  uint32_t choices, experts;
};

struct MoeChoose {
  Routing routing;
  rows::Operand logits;        // [tokens, experts]
  const int32_t* token_count;  // The tokens from this one on are padding.
  float* scores;
  uint32_t tokens, top_k;
};

struct MoePlace {
  Routing routing;
  uint64_t* ends;   // [experts]: the slot after each expert's last.
  uint32_t* slots;  // The row of each choice in a matrix that is sorted by expert.
};

struct MoeScatter {
  rows::Grid grid;
  rows::Operand tokens, by_expert;
  const uint32_t* slots;
  uint32_t top_k;
};

struct MoeGather {
  rows::Grid grid;
  rows::Operand tokens, by_expert;
  const uint32_t* slots;
  const float* scores;
  uint32_t top_k;
  uint32_t normalizes;  // If set, a token's scores are divided by their sum.
  uint32_t* counts;     // [experts], which are set to zero.
  uint32_t experts;
};

}  // namespace opkiln::moe
