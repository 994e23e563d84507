// A warp's GEMM, sums += a * transpose(b), on a register tile of M x N MMA tiles.
//
// Each fragment of b is read from shared memory (LDS) once, and feeds M products. An operand is any
// class that hands out slices: the fragments of one tile of rows, for a short stretch of k.
#pragma once

#include "kernels/portable/tile.h"
#include "kernels/portable/tile/arithmetic.h"
#include "kernels/portable/tile/swizzled.h"

namespace opkiln::tile {

// One of the lane's elements of a register tile: [r][c] of the MMA tile [m][n].
struct Element {
  uint32_t m, n, r, c;
};

template <typename T, uint32_t kM, uint32_t kN>
struct Tiles {
  Vector<Vector<Tile<T>, kN>, kM> tiles;

  OPKILN_DEVICE auto& operator[](uint32_t m) { return tiles[m]; }
  OPKILN_DEVICE const auto& operator[](uint32_t m) const { return tiles[m]; }
  OPKILN_DEVICE T& operator[](Element i) { return tiles[i.m][i.n][i.r][i.c]; }
  OPKILN_DEVICE const T& operator[](Element i) const { return tiles[i.m][i.n][i.r][i.c]; }
};

// A value for each of the lane's rows of such a tile.
template <typename T, uint32_t kM>
struct RowValues {
  Vector<Vector<T, kRows>, kM> values;

  OPKILN_DEVICE T& operator[](Element i) { return values[i.m][i.r]; }
  OPKILN_DEVICE const T& operator[](Element i) const { return values[i.m][i.r]; }
};

// Calls `function(element)` for each of the lane's elements of M x N tiles.
template <uint32_t kM, uint32_t kN, typename Function>
OPKILN_DEVICE void for_each(Function function) {
#pragma unroll
  for (uint32_t i = 0; i < kM * kN; ++i) {
    for_each([&](uint32_t r, uint32_t c) { function(Element{i / kN, i % kN, r, c}); });
  }
}

// Multiplies each row of a GEMM's sums by its own factor.
template <uint32_t kM, uint32_t kN>
OPKILN_DEVICE void scale_rows(Tiles<float, kM, kN>& sums, const RowValues<float, kM>& factors) {
#pragma unroll
  for (uint32_t i = 0; i < kM * kN; ++i) {
    Tile<float>& tile = sums[i / kN][i % kN];
    vendor::keep_in_accumulators(&tile[0][0]);
    for_each([&](uint32_t r, uint32_t c) { tile[r][c] *= factors[{i / kN, 0, r, c}]; });
    vendor::keep_in_accumulators(&tile[0][0]);
  }
}

// The tiles in a slice of a GEMM that is kK tiles deep. An MFMA fragment is only 8 bytes, so a lane
// reads two at once, and CDNA 4 multiplies both in one instruction. The lane then has 8
// neighbouring k, and not 4 of each tile. That changes no sum, as long as both operands agree.
template <uint32_t kK>
constexpr uint32_t kSlice = OPKILN_HAS_MFMA && kK % 2 == 0 ? 2 : 1;

// Whether a GEMM can read its right operand transposed, with ldmatrix.trans.
template <typename T>
constexpr bool kReadsTransposed = OPKILN_HAS_MMA && detail::kHasInstruction<T>;

// Rounds fp32 results, to be the next GEMM's operand. AMD's chips with no instruction for bf16
// would spend six on each element, and take one and a half if ties go away from zero. That keeps
// their NaNs, which have no low bits to carry into the sign.
template <typename T>
OPKILN_DEVICE PackedTile round_operand(const Tile<float>& tile) {
  if constexpr (kIsSame<T, Half> || OPKILN_HAS_BF16_ROUNDING || OPKILN_HAS_MMA ||
                OPKILN_HAS_MMA_VOLTA) {
    return bit_cast<PackedTile>(round_to<T>(tile));
  } else {
    const auto bits = bit_cast<Vector<uint32_t, kRows * kColumns>>(tile);
    PackedTile pairs;
#pragma unroll
    for (uint32_t i = 0; i < kRows * kColumns / 2; ++i) {
      pairs[i] = vendor::high_halves(bits[2 * i] + 0x8000, bits[2 * i + 1] + 0x8000);
    }
    return pairs;
  }
}

// An operand whose tiles the warp holds in registers.
template <typename T, uint32_t kM, uint32_t kK>
struct InRegisters {
  Vector<Vector<PackedTile, kK>, kM> tiles;

  template <bool kIsLeft, uint32_t kCount>
  OPKILN_DEVICE auto slice(uint32_t m, uint32_t k) const {
    static_assert(kIsLeft);
    if constexpr (detail::kHasInstruction<T>) {
      Vector<Left<T>, kCount> fragments;
#pragma unroll
      for (uint32_t i = 0; i < kCount; ++i) fragments[i] = Left<T>::from(tiles[m][k + i]);
      return fragments;
    } else {
      return detail::whole_rows(tiles[m][k]);
    }
  }
};

// The same, turned into fragments once. Where kHasWholeRows, that saves shuffles in each GEMM, and
// takes twice the registers.
template <typename T, uint32_t kM, uint32_t kK>
struct InFragments {
  Vector<Vector<Left<T>, kK>, kM> fragments;

  OPKILN_DEVICE explicit InFragments(const InRegisters<T, kM, kK>& operand) {
#pragma unroll
    for (uint32_t i = 0; i < kM * kK; ++i) {
      fragments[i / kK][i % kK] = Left<T>::from(operand.tiles[i / kK][i % kK]);
    }
  }

  template <bool kIsLeft, uint32_t kCount>
  OPKILN_DEVICE Vector<Left<T>, 1> slice(uint32_t m, uint32_t k) const {
    return {fragments[m][k]};
  }
};

#if OPKILN_HAS_MMA
// ldmatrix fills four neighbouring registers with a tile's quarters. They are read in the order in
// which the MMA takes them, so that none has to be moved.
template <typename T, bool kIsLeft, bool kTransposes, typename Matrix>
OPKILN_DEVICE Vector<detail::Operand<T, kIsLeft>, 1> load_fragment(const Matrix& matrix,
                                                                   Position tile, Position origin) {
  const uint32_t minor = lane_index() / 8 % 2 * 8, major = lane_index() / 16 * 8,
                 y = lane_index() % 8;
  const Position own =
      kIsLeft != kTransposes ? Position{minor + y, major} : Position{major + y, minor};
  uint32_t words[4];
  vendor::load_matrices<kTransposes>(matrix.at(tile, own, origin), words);
  return {{{{words[0], words[kIsLeft ? 2 : 1], words[kIsLeft ? 1 : 2], words[3]}}}};
}
#endif

// An operand in a Swizzled matrix, from `origin` on. Its k runs along the rows.
template <typename T, typename Matrix>
struct InShared {
  const Matrix& matrix;
  Position origin;

  template <uint32_t kCount>
  OPKILN_DEVICE Words<kCount> read(Position constant, Position of_lane) const {
    return opkiln::load_shared<kCount / 2>(matrix.at(constant, of_lane, origin));
  }

  // Returns tile k of row `top + y`, where `top` is a constant.
  OPKILN_DEVICE detail::WholeRow whole_row(uint32_t top, uint32_t y, uint32_t k) const {
    const Words<kChunk> halves[] = {read<kChunk>({top, k * kSize}, {y, 0}),
                                    read<kChunk>({top, k * kSize + kChunk}, {y, 0})};
    return bit_cast<detail::WholeRow>(halves);
  }

  template <bool kIsLeft, uint32_t kCount>
  OPKILN_DEVICE auto slice(uint32_t m, uint32_t k) const {
    using Fragment = detail::Operand<T, kIsLeft>;
    if constexpr (!detail::kHasInstruction<T>) {
      Vector<detail::WholeRow, kRows> rows;
#pragma unroll
      for (uint32_t r = 0; r < kRows; ++r) {
        rows[r] = whole_row(m * kSize + row_offset(r), row(0), k);
      }
      return rows;
    } else if constexpr (detail::kHasWholeRows<T>) {
      return bit_cast<Vector<Fragment, 1>>(whole_row(m * kSize, Fragment::whole_row(), k));
    } else {
#if OPKILN_HAS_MMA
      return load_fragment<T, kIsLeft, false>(matrix, {m * kSize, k * kSize}, origin);
#else
      return bit_cast<Vector<Fragment, kCount>>(
          read<kCount * kRows * kColumns>({m * kSize, k * kSize}, {row(0), kCount * column(0)}));
#endif
    }
  }
};

// The same with k running down the columns, where kReadsTransposed.
template <typename T, typename Matrix>
struct TransposedInShared {
  const Matrix& matrix;
  Position origin;

#if OPKILN_HAS_MMA
  template <bool kIsLeft, uint32_t kCount>
  OPKILN_DEVICE auto slice(uint32_t m, uint32_t k) const {
    return load_fragment<T, kIsLeft, true>(matrix, {k * kSize, m * kSize}, origin);
  }
#endif
};

template <typename T, uint32_t kCount>
OPKILN_DEVICE void multiply_add(Tile<float>& sums, const Vector<Left<T>, kCount>& a,
                                const Vector<Right<T>, kCount>& b) {
  if constexpr (OPKILN_HAS_MFMA_K32 && kCount == 2) {
    vendor::multiply_add<detail::kMfma16x16x32, kIsSame<T, BFloat16>>(&b[0].words[0],
                                                                      &a[0].words[0], &sums[0][0]);
  } else {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) multiply_add(sums, a[i], b[i]);
  }
}

// Adds a * transpose(b) over kK tiles of k. The whole warp must call it. Unless kReadAhead is
// zero, only so many slices of b are read before their products.
template <typename T, uint32_t kK, uint32_t kReadAhead = 0, uint32_t kM, uint32_t kN, typename A,
          typename B>
OPKILN_DEVICE void gemm(Tiles<float, kM, kN>& sums, const A& a, const B& b) {
  constexpr uint32_t kCount = kSlice<kK>;
#pragma unroll
  for (uint32_t k = 0; k < kK; k += kCount) {
    Vector<decltype(a.template slice<true, kCount>(0, 0)), kM> lefts;
#pragma unroll
    for (uint32_t m = 0; m < kM; ++m) lefts[m] = a.template slice<true, kCount>(m, k);
#pragma unroll
    for (uint32_t n = 0; n < kN; ++n) {
      if constexpr (detail::kHasInstruction<T>) {
        const auto right = b.template slice<false, kCount>(n, k);
#pragma unroll
        for (uint32_t m = 0; m < kM; ++m) multiply_add<T>(sums[m][n], lefts[m], right);
        if constexpr (kReadAhead > 0) {
          if ((k * kN + n + 1) % kReadAhead == 0) vendor::scheduling_barrier();
        }
      } else {
#pragma unroll
        for (uint32_t c = 0; c < kColumns; ++c) {
          const detail::WholeRow right = b.whole_row(n * kSize + column_offset(c), column(0), k);
#pragma unroll
          for (uint32_t m = 0; m < kM; ++m) {
            detail::add_to_column<T>(sums[m][n], c, lefts[m], right);
          }
          vendor::scheduling_barrier();
        }
      }
    }
  }
}

}  // namespace opkiln::tile
