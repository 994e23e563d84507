// Rows of a matrix that a block stages in shared memory (LDS), for its warps' GEMMs.
//
// A GEMM may sum along the rows, as query * transpose(key) does, or down them, as weights * value
// does. Where no instruction reads a fragment transposed, the threads transpose the rows once, on
// their way in.
#pragma once

#include "kernels/portable/tile/gemm.h"
#include "kernels/portable/tile/subnormals.h"

namespace opkiln::tile {

// Is empty unless kIsPresent. Such a member must not be [[no_unique_address]], with which nvcc has
// put the members after it at odd addresses.
template <bool kIsPresent, typename T>
struct Optional : T {};
template <typename T>
struct Optional<false, T> {};

// Where row k goes among its 32, for an MFMA whose left operand is a pair of tiles from an earlier
// GEMM. A lane then has 4 neighbouring k of each tile, and not 8 in a run.
OPKILN_DEVICE uint32_t paired_order(uint32_t k) {
  return (k & ~28u) | (k & 12) << 1 | (k & 16) >> 2;
}

// A block of kThreads stages kCount rows that are kDepth tiles wide. GEMMs sum along them if
// kSumsAlong, and down kDepthDown tiles of their columns.
template <typename T, uint32_t kThreads, uint32_t kCount, uint32_t kDepth, bool kSumsAlong,
          uint32_t kDepthDown>
class Staged {
  static constexpr bool kIsTransposed = kDepthDown > 0 && !kReadsTransposed<T>;
  static constexpr bool kHasRows = kSumsAlong || !kIsTransposed;
  static constexpr uint32_t kWidth = kDepth * kSize,
                            kWidthDown = kIsTransposed ? kDepthDown * kSize : kSize;

  // A thread takes one chunk from each of several rows. To transpose, it needs those in pairs.
  static constexpr uint32_t kThreadsInRow = kWidth / kChunk, kTogether = kIsTransposed ? 2 : 1;
  static constexpr uint32_t kRowsInRound = kThreads / kThreadsInRow * kTogether;
  static constexpr uint32_t kChunks = (kCount + kRowsInRound - 1) / kRowsInRound * kTogether;

  using Rows = Swizzled<kCount, kWidth>;
  using Columns = Swizzled<kWidthDown, kCount, true>;
  using Chunk = Words<kChunk>;

 public:
  using Loads = Optional<!OPKILN_HAS_ASYNC_COPY, Vector<Chunk, kChunks>>;

  // Starts to load the rows of `source` from (top, left) on. Past the source's edges, it loads the
  // nearest() elements that exist, because behind a branch, each load would be waited for at once.
  // With kPads, the columns past the edge are zeros.
  template <bool kPads = false, typename Source>
  OPKILN_DEVICE Loads fetch(const Source& source, uint32_t top, uint32_t left = 0) {
    Loads loads;
    const uint32_t x = own_column();
    const bool is_present = !kPads || source.has_column(left + x);
#pragma unroll
    for (uint32_t i = 0; i < kChunks; ++i) {
      const T* from = source.nearest(top + round_of(i) + own_row(i) % kCount, left + x);
      if constexpr (OPKILN_HAS_ASYNC_COPY) {
        if (has_share()) start_copy(rows_.at({round_of(i), 0}, {own_row(i), x}), from, is_present);
      } else {
        loads[i] = load_words<kChunk>(from);
      }
    }
    return loads;
  }

  // Stores what fetch() loaded. A transpose gets the columns from `first_down` on. The thread's
  // chunks are zeros unless `is_present`.
  OPKILN_DEVICE void land(Loads loads, uint32_t first_down = 0, bool is_present = true) {
    if constexpr (!OPKILN_HAS_ASYNC_COPY) {
      if (!has_share()) return;
      const uint32_t x = own_column();
#pragma unroll
      for (uint32_t i = 0; i < kChunks; ++i) {
#pragma unroll
        for (uint32_t& pair : loads[i].elements) pair = is_present ? pair : 0;
        if constexpr (kNeedsScaling<T>) {
          const float factor =
              lift(loads[i], ((1ull << kThreadsInRow) - 1) << (lane_index() - x / kChunk));
          if (x == 0) factors_[round_of(i) + own_row(i)] = factor;
        }
        if constexpr (kHasRows) {
          store_shared(rows_.at({round_of(i), 0}, {own_row(i), x}), loads[i]);
        }
      }
      if constexpr (kIsTransposed) {
        if (kWidthDown == kWidth) return transpose(loads, x);
        if (x - first_down < kWidthDown) transpose(loads, x % kWidthDown);
      }
    }
  }

  // The first of the columns that this thread moves.
  OPKILN_DEVICE static uint32_t own_column() { return thread() % kThreadsInRow * kChunk; }

  // The rows from `top` on, as an operand that is summed along them.
  OPKILN_DEVICE auto along(uint32_t top) const { return InShared<T, Rows>{rows_, {top, 0}}; }

  // The same as one that is summed down them, from column `first_down` on. Its GEMM must have the
  // slices of one over all kCount rows.
  OPKILN_DEVICE auto down(uint32_t top, uint32_t first_down, uint32_t skipped_tiles = 0) const {
    if constexpr (kIsTransposed) {
      return InShared<T, Columns>{columns_, {skipped_tiles * kSize, top}};
    } else {
      return TransposedInShared<T, Rows>{rows_, {top, first_down + skipped_tiles * kSize}};
    }
  }

  // Where kNeedsScaling, a row's true values are its elements times this.
  OPKILN_DEVICE float factor(uint32_t y) const { return factors_[y]; }

 private:
  // Wide rows leave no registers for addresses, so those are computed anew in each step.
  OPKILN_DEVICE static uint32_t thread() {
    return (kWidth < 128 ? thread_index() : vendor::keep_in_loop(thread_index())) % kThreads;
  }

  OPKILN_DEVICE static uint32_t round_of(uint32_t i) { return i / kTogether * kRowsInRound; }
  OPKILN_DEVICE static uint32_t own_row(uint32_t i) {
    return thread() / kThreadsInRow * kTogether + i % kTogether;
  }

  // Narrow rows leave some threads with nothing to move.
  OPKILN_DEVICE static bool has_share() { return kRowsInRound <= kCount || own_row(0) < kCount; }

  // A word of the transpose has the same column of two neighbouring rows.
  OPKILN_DEVICE void transpose(const Loads& loads, uint32_t x) {
#pragma unroll
    for (uint32_t i = 0; i < kChunks; i += 2) {
      uint32_t k = round_of(i) + own_row(i);
      if (kSlice<kCount / kSize> == 2) k = paired_order(k);
#pragma unroll
      for (uint32_t j = 0; j < kChunk; ++j) {
        const uint32_t upper = loads[i][j / 2], lower = loads[i + 1][j / 2];
        const uint32_t pair =
            j % 2 ? vendor::high_halves(upper, lower) : vendor::low_halves(upper, lower);
        store_shared(columns_.at({j, 0}, {x, k}), Words<2>{pair});
      }
    }
  }

  Optional<kHasRows, Rows> rows_;
  Optional<kIsTransposed, Columns> columns_;
  Optional<kNeedsScaling<T>, Vector<float, kCount>> factors_;
};

}  // namespace opkiln::tile
