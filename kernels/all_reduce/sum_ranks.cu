// The all-reduce's inner loop, for the CPU only: own[i] = the sum of element i over all ranks.
//
// One thread adds the terms in fp32, a tile at a time. Every rank adds them in rank order, so all
// get the same bits.
#include "kernels/all_reduce/arguments.h"
#include "kernels/portable/floats.h"

namespace opkiln {
namespace {

// The totals stay in the first-level cache while each rank's term streams past.
constexpr uint32_t kTile = 256;

template <typename T>
OPKILN_DEVICE void sum_tile(const SumRanksArguments& arguments, uint64_t at, uint32_t count) {
  T* const own = static_cast<T*>(arguments.own) + at;
  const auto term = [&](uint32_t rank) -> const T* {
    const char* other = static_cast<const char*>(arguments.others) + rank * arguments.stride;
    return rank == arguments.rank ? own : reinterpret_cast<const T*>(other) + at;
  };

  float totals[kTile];
  const T *first = term(0), *second = term(1);
  for (uint32_t i = 0; i < count; ++i) totals[i] = widen(first[i]) + widen(second[i]);
  for (uint32_t rank = 2; rank < arguments.ranks; ++rank) {
    const T* next = term(rank);
    for (uint32_t i = 0; i < count; ++i) totals[i] += widen(next[i]);
  }
  for (uint32_t i = 0; i < count; ++i) own[i] = round_to<T>(totals[i]);
  if (arguments.copy)
    __builtin_memcpy(static_cast<T*>(arguments.copy) + at, own, count * sizeof(T));
}

template <typename T>
OPKILN_DEVICE void sum_ranks(const SumRanksArguments& arguments) {
  uint64_t at = 0;
  for (; at + kTile <= arguments.count; at += kTile) sum_tile<T>(arguments, at, kTile);
  sum_tile<T>(arguments, at, arguments.count - at);
}

}  // namespace

OPKILN_KERNEL(sum_ranks_float32, 1, SumRanksArguments) { sum_ranks<float>(arguments); }
OPKILN_KERNEL(sum_ranks_float16, 1, SumRanksArguments) { sum_ranks<Half>(arguments); }
OPKILN_KERNEL(sum_ranks_bfloat16, 1, SumRanksArguments) { sum_ranks<BFloat16>(arguments); }

}  // namespace opkiln
