// The 8-bit "dynamic" code of Dettmers et al. (2022), as bitsandbytes lays it out.
//
// A value is a level between 0 and 1, times the largest magnitude in its block. The levels span
// seven decades. Each decade is cut into equal cells with a level in the middle of each, and has
// twice as many cells as the decade below. 0 and 1 are levels too.
//
//                 cells in a decade   levels by rank   code
//   first moment  1, 2, ... 64        0 to 128         127 + rank, or 127 - rank if negative
//   second moment 2, 4, ... 128       0 to 255         rank
#pragma once

#include "kernels/portable/math.h"

namespace opkiln {

// It lives in shared memory, where each block works it out anew.
class Codebook {
 public:
  static constexpr uint32_t kEntries = 256;

  // Every entry must be filled before any is used.
  OPKILN_DEVICE void fill(uint32_t entry) {
    const float rank = static_cast<float>(entry) - kZero;
    const float level = rank == 0.0f ? 0.0f : rank == 128.0f ? 1.0f : level_at(abs(rank));
    first_[entry] = rank < 0.0f ? -level : level;
    second_[entry] = entry == 0 ? 0.0f : entry == 255 ? 1.0f : level_at(0.5f * entry + 0.25f);
    if (entry >= kBinades) return;
    Line line = line_of(0);
#pragma unroll
    for (uint32_t decade = 1; decade < kDecades; ++decade) {
      if (bit_cast<float>(entry << 23) >= level_at(1 << decade)) line = line_of(decade);
    }
    of_binade_[entry] = line;
  }

  OPKILN_DEVICE float first_moment(uint32_t code) const { return first_[code]; }
  OPKILN_DEVICE float second_moment(uint32_t code) const { return second_[code]; }

  // To encode x is to find its rank, as a real number that runs linearly from each level to the
  // next, and to round that down after adding `dither`, which is in [0, 1). A search of the levels
  // would wait on shared memory's banks. The first and last intervals are shorter than a cell, and
  // have lines of their own. -1 has no code, and becomes its neighbour.
  OPKILN_DEVICE uint32_t encode_first(float x, float dither) const {
    const Line& line = of_binade_[binade_of(x)];
    const float size = abs(x), inner = last_rank(line) + bent(fma(size, line.slope, line.offset));
    const float rank = max(min(inner, size * (1.0f / level_at(1))), fma(size, kTop, 128.0f - kTop));
    return to_code(kZero + (x < 0.0f ? -rank : rank) + dither, 0.0f);
  }

  // A second moment that was rounded to zero would leave the first to be divided by eps alone, so
  // it is at least the lowest level.
  OPKILN_DEVICE uint32_t encode_second(float x, float dither) const {
    const Line& line = of_binade_[binade_of(x)];
    const float cells = fma(2.0f, fma(x, line.slope, line.offset), -0.5f);
    const float inner = fma(2.0f, last_rank(line), bent(cells));
    return to_code(max(inner, fma(x, 2 * kTop, 255.0f - 2 * kTop)) + dither, 1.0f);
  }

 private:
  static constexpr uint32_t kDecades = 7;
  static constexpr uint32_t kBinades = 128;  // The exponents of fp32 up to that of 1.
  static constexpr float kZero = 127.0f;     // The first moment's code for zero.
  static constexpr float kTop = 128 / 0.9f;  // Its rank's slope from the last cell's level to 1.

  // slope * x + offset is how many of a decade's cells x lies beyond that decade's last level. The
  // cells are the first moment's.
  struct alignas(8) Line {
    float slope, offset;
  };

  static OPKILN_DEVICE Line line_of(uint32_t decade) {
    constexpr float kTops[] = {1e-6f, 1e-5f, 1e-4f, 1e-3f, 1e-2f, 1e-1f, 1.0f};
    const auto cells = static_cast<float>(1 << decade);
    return {cells / (0.9f * kTops[decade]), 0.5f - cells / 0.9f};
  }

  // That level's rank is 2 * cells - 1.
  static OPKILN_DEVICE float last_rank(const Line& line) { return fma(line.offset, -1.8f, -0.1f); }

  // Takes cells beyond a decade's last level to ranks beyond it. The next decade's cells are five
  // times as wide, so its first level is three of these away.
  static OPKILN_DEVICE float bent(float cells) {
    return min(min(cells, cells * (1.0f / 3)), fma(cells, 0.2f, 0.4f));
  }

  // A level is convex in its rank, so it is the greatest of the decades' lines.
  static OPKILN_DEVICE float level_at(float rank) {
    float level = 0.0f;
#pragma unroll
    for (uint32_t decade = 0; decade < kDecades; ++decade) {
      const float cells = rank - static_cast<float>((2 << decade) - 1);
      level = max(level, (cells - line_of(decade).offset) * (1.0f / line_of(decade).slope));
    }
    return level;
  }

  static OPKILN_DEVICE uint32_t binade_of(float x) {
    return bit_cast<uint32_t>(x) >> 23 & (kBinades - 1);
  }

  static OPKILN_DEVICE uint32_t to_code(float dithered, float lowest) {
    return static_cast<int32_t>(clamp(dithered, lowest, 255.0f));
  }

  Line of_binade_[kBinades];
  float first_[kEntries], second_[kEntries];
};

}  // namespace opkiln
