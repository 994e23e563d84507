// Detects overlapping tensors, by sorting their extents by address and sweeping over them once.
#include "kernels/multi_tensor/overlap.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <vector>

namespace opkiln::multi_tensor {
namespace {

// For thousands of parameters a comparison sort would take longer than the update itself, so this
// is a radix sort, over only the digits in which the addresses differ.
std::vector<Extent> sorted_by_address(std::span<const Extent> unsorted) {
  std::vector<Extent> extents(unsorted.begin(), unsorted.end()), scratch(unsorted.size());
  constexpr int kDigitBits = 8;
  constexpr uintptr_t kDigitMask = (1 << kDigitBits) - 1;
  uintptr_t differing = 0;
  for (const Extent& extent : extents) differing |= extent.begin ^ extents[0].begin;

  while (differing != 0) {
    const int shift = std::countr_zero(differing);
    std::array<uint32_t, kDigitMask + 1> next{};
    for (const Extent& extent : extents) ++next[extent.begin >> shift & kDigitMask];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0u);
    for (const Extent& extent : extents)
      scratch[next[extent.begin >> shift & kDigitMask]++] = extent;
    std::swap(extents, scratch);
    differing &= ~(kDigitMask << shift);
  }
  return extents;
}

}  // namespace

bool has_overlap(std::span<const Extent> extents) {
  // Tensors mostly stay where they are from one step to the next, so the last good list is cached.
  thread_local std::vector<Extent> known_apart;
  if (std::ranges::equal(extents, known_apart)) return false;

  uintptr_t used_until = 0, written_until = 0;
  for (const Extent& extent : sorted_by_address(extents)) {
    if (extent.begin < (extent.written ? used_until : written_until)) return true;
    const uintptr_t end = extent.begin + extent.bytes;
    used_until = std::max(used_until, end);
    if (extent.written) written_until = end;
  }
  known_apart.assign(extents.begin(), extents.end());
  return false;
}

}  // namespace opkiln::multi_tensor
