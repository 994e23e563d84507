// Attention's two GEMMs, query * transpose(key) and weights * value, for one warp.
//
// A warp holds a few strips of 16 rows of one operand, and the block stages the other. Where the
// matrix cores take subnormals for zero, every row of either is scaled by a power of two, and the
// sums are scaled back.
#pragma once

#include "kernels/attention/tensors.h"
#include "kernels/portable/tile/staged.h"

namespace opkiln::attention {

using tile::Element;
using tile::for_each;
using tile::Optional;
using tile::Tiles;

constexpr uint32_t kInLane = tile::kRows * tile::kColumns;  // A lane's elements of a tile.

template <typename V>
using Block = Tiles<float, V::kStrips, V::kTiles>;  // The scores that are in registers at a time.
template <typename V>
using Sums = Tiles<float, V::kStrips, V::kSums>;
template <typename V>
using OfRows = tile::RowValues<float, V::kStrips>;

// Calls `function(element, y)` with the first element of each of the lane's rows. The warp's first
// row is `top`.
template <typename V, typename Function>
OPKILN_DEVICE void for_each_row(uint32_t top, Function function) {
#pragma unroll
  for (uint32_t i = 0; i < V::kStrips * tile::kRows; ++i) {
    const uint32_t m = i / tile::kRows, r = i % tile::kRows;
    function(Element{m, 0, r, 0}, top + m * tile::kSize + tile::row(r));
  }
}

// Replaces each element with `function(element, value)`.
template <uint32_t kM, uint32_t kN, typename Function>
OPKILN_DEVICE void update(Tiles<float, kM, kN>& tiles, Function function) {
  for_each<kM, kN>([&](Element i) { tiles[i] = function(i, tiles[i]); });
}

// A warp's rows of an operand, in registers.
template <typename V, typename Operand>
struct HeldInRegisters {
  Operand rows;
  Vector<float, V::kStrips> factors;

  OPKILN_DEVICE const Operand& operand() const { return rows; }
  OPKILN_DEVICE float factor(uint32_t m) const { return factors[m]; }
};

template <typename V, typename Source>
OPKILN_DEVICE auto load_rows(const Source& source, uint32_t top) {
  using T = typename V::T;
  constexpr uint32_t kSlice = tile::kSlice<V::kDepth>, kRun = kSlice * tile::kRun;
  using Words = tile::Words<kRun>;
  constexpr uint32_t kRuns = tile::kColumns / tile::kRun;
  Vector<Vector<Vector<Vector<Words, kRuns>, tile::kRows>, V::kDepth / kSlice>, V::kStrips> runs;
  for_each_row<V>(top, [&](Element i, uint32_t y) {
    const T* row = source.nearest(y, 0);
#pragma unroll
    for (uint32_t j = 0; j < V::kDepth / kSlice * kRuns; ++j) {
      const uint32_t x = (j / kRuns * tile::kSize + tile::column(j % kRuns * tile::kRun)) * kSlice;
      Words& run = runs[i.m][j / kRuns][i.r][j % kRuns];
      run = tile::load_words<kRun>(row + smaller(x, source.size - kRun));
      // As a condition, each of these would hold two scalar registers until its load arrives.
      const uint32_t mask = V::kIsPlain ? ~0u : opaque(static_cast<int32_t>(x - source.size) >> 31);
#pragma unroll
      for (uint32_t& pair : run.elements) pair &= mask;
    }
  });
  using Tiled = tile::InRegisters<T, V::kStrips, V::kDepth>;
  HeldInRegisters<V, Tiled> held = {bit_cast<Tiled>(runs), {}};
  if constexpr (tile::kNeedsScaling<T>) {
#pragma unroll
    for (uint32_t m = 0; m < V::kStrips; ++m) held.factors[m] = tile::lift_rows(held.rows.tiles[m]);
  }
  // Where there are registers to spare, the rows are turned into fragments only once.
  if constexpr (tile::detail::kHasWholeRows<T> &&
                V::kDepth <= (V::kIsForward && V::kIsGeneral ? 8 : 4)) {
    using Fragments = tile::InFragments<T, V::kStrips, V::kDepth>;
    return HeldInRegisters<V, Fragments>{Fragments(held.rows), {}};
  } else {
    return held;
  }
}

template <typename V>
using StagedPanel = tile::Staged<typename V::T, V::kThreads, V::kPanel, V::kDepth, true,
                                 V::kIsFused ? V::kDepth : 0>;

// The same in shared memory.
template <typename V>
struct HeldInShared {
  const StagedPanel<V>& panel;
  uint32_t top;

  OPKILN_DEVICE auto operand() const { return panel.along(top); }
  OPKILN_DEVICE float factor(uint32_t m) const {
    return panel.factor(top + m * tile::kSize + tile::row(0));
  }
};

// The panel is whole after the main loop's first barrier.
template <typename V, typename Source>
OPKILN_DEVICE void stage_panel(StagedPanel<V>& panel, const Source& source, const Place& place) {
  const auto loads = panel.template fetch<true>(source, place.panel * V::kPanel);
  panel.land(loads, 0, source.has_column(panel.own_column()));
}

// Loads the block's panel of an operand, to shared memory if the block has room there for it. The
// columns past the head's size are zeros, which cancel whatever the other operand has there.
template <typename V, bool kIsShared, typename Source>
OPKILN_DEVICE auto hold(Optional<kIsShared, StagedPanel<V>>& panel, const Source& source,
                        const Place& place) {
  if constexpr (kIsShared) {
    stage_panel<V>(panel, source, place);
    return HeldInShared<V>{panel, top_in_panel<V>()};
  } else {
    return load_rows<V>(source, top_of<V>(place));
  }
}

// Adds the dot products of the held rows with the staged ones from `first` on.
template <typename V, typename Held, typename Staged>
OPKILN_DEVICE void add_dots(Block<V>& sums, const Held& held, const Staged& staged,
                            uint32_t first) {
  using T = typename V::T;
  if constexpr (tile::kNeedsScaling<T>) {
    Block<V> terms = {};
    tile::gemm<T, V::kDepth, V::kReadAhead>(terms, held.operand(), staged.along(first));
    for_each<V::kStrips, V::kTiles>([&](Element i) {
      const float factor =
          held.factor(i.m) * staged.factor(first + i.n * tile::kSize + tile::column(i.c));
      sums[i] = fma(terms[i], factor, sums[i]);
    });
  } else {
    tile::gemm<T, V::kDepth, V::kReadAhead>(sums, held.operand(), staged.along(first));
  }
  // An MMA computes a whole tile, so one element of each keeps the GEMM from sinking.
  for_each<V::kStrips, V::kTiles>([&](Element i) {
    if (i.r + i.c == 0 || tile::kNeedsScaling<T>) vendor::compute_now(sums[i]);
  });
}

template <typename V>
OPKILN_DEVICE auto rounded(const Block<V>& block) {
  tile::InRegisters<typename V::T, V::kStrips, V::kTiles> operand;
#pragma unroll
  for (uint32_t i = 0; i < V::kStrips * V::kTiles; ++i) {
    const uint32_t m = i / V::kTiles, n = i % V::kTiles;
    operand.tiles[m][n] = tile::round_operand<typename V::T>(block[m][n]);
  }
  return operand;
}

// The first of the block's columns of the sums.
template <typename V>
OPKILN_DEVICE uint32_t first_sum(const Place& place) {
  return V::kParts == 1 ? 0 : place.part * V::kSums * tile::kSize;
}

// Adds weights * (the staged rows from `first` on, and their columns from `left` on).
template <typename V, typename Staged>
OPKILN_DEVICE void add_weighted(Sums<V>& sums, Block<V> weights, const Staged& staged,
                                uint32_t first, uint32_t left) {
  using T = typename V::T;
  static_assert(tile::kSlice<V::kTiles> == tile::kSlice<V::kStep / tile::kSize>);
  if constexpr (tile::kNeedsScaling<T>) {
    for_each<V::kStrips, V::kTiles>([&](Element i) {
      weights[i] *= staged.factor(first + i.n * tile::kSize + tile::column(i.c));
    });
    Vector<float, V::kStrips> factors;
#pragma unroll
    for (uint32_t m = 0; m < V::kStrips; ++m) factors[m] = tile::fit_rows(weights[m]);
    const auto operand = rounded<V>(weights);
#pragma unroll
    for (uint32_t d = 0; d < V::kSums; ++d) {
      Tiles<float, V::kStrips, 1> terms = {};
      tile::gemm<T, V::kTiles, V::kReadAhead>(terms, operand, staged.down(first, left, d));
      for_each<V::kStrips, 1>([&](Element i) {
        float& sum = sums[{i.m, d, i.r, i.c}];
        sum = fma(terms[i], factors[i.m], sum);
      });
    }
  } else {
    tile::gemm<T, V::kTiles, V::kReadAhead>(sums, rounded<V>(weights), staged.down(first, left));
  }
}

// Stores a row of the sums, times `factor`, in as many columns from `left` on as `row` has.
template <typename V, typename T>
OPKILN_DEVICE void store_row(T* row, uint32_t size, uint32_t left, const Sums<V>& sums,
                             Element first, float factor) {
#pragma unroll
  for (uint32_t i = 0; i < V::kSums * tile::kColumns; i += tile::kRun) {
    const uint32_t d = i / tile::kColumns, c = i % tile::kColumns;
    Vector<float, tile::kRun> run;
#pragma unroll
    for (uint32_t j = 0; j < tile::kRun; ++j) run[j] = sums[{first.m, d, first.r, c + j}] * factor;
    const uint32_t x = left + d * tile::kSize + tile::column(c);
    if (x < size) store(row + x, round_to<T>(run));
  }
}

// On NVIDIA, a row's four lanes have two columns each in either half of a tile, which fill only
// half a sector. So neighbours trade halves, and one store writes it all. The whole warp must call.
template <typename V, typename T>
OPKILN_DEVICE void store_row_in_sectors(T* row, bool exists, const Sums<V>& sums, Element first,
                                        float factor) {
  const bool is_odd = tile::lane_in_row() % 2;
  row += is_odd * tile::kChunk + tile::lane_in_row() / 2 * 4;
#pragma unroll
  for (uint32_t d = 0; d < V::kSums; ++d) {
    const auto four = map([&](float sum) { return sum * factor; }, sums[first.m][d][first.r]);
    auto halves = bit_cast<tile::Words<4>>(round_to<T>(four));
    const uint32_t theirs = shuffle_xor(is_odd ? halves[0] : halves[1], 1);
    halves = {is_odd ? theirs : halves[0], is_odd ? halves[1] : theirs};
    if (exists) store(reinterpret_cast<uint32_t*>(row + d * tile::kSize), halves);
  }
}

template <typename V>
OPKILN_DEVICE void store_sums(const Rows<typename V::T>& rows, const Place& place,
                              const Sums<V>& sums, float factor) {
  for_each_row<V>(top_of<V>(place), [&](Element i, uint32_t y) {
    if constexpr (V::kIsPlain) {
      store_row_in_sectors<V>(rows.nearest(y, 0), y < rows.count, sums, i, factor);
    } else if (y < rows.count) {
      store_row<V>(rows.nearest(y, 0), rows.size, first_sum<V>(place), sums, i, factor);
    }
  });
}

}  // namespace opkiln::attention
