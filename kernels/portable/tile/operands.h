// The A and B fragments of an MMA, here called Left and Right, made from a Tile in registers or
// loaded from shared memory (LDS).
#pragma once

#include "kernels/portable/floats.h"
#include "kernels/portable/shared_memory.h"
#include "kernels/portable/tile/layout.h"

#if defined(OPKILN_MOCK_DEVICE)
#include "kernels/portable/vendor/mock_matrix.h"
#elif defined(__HIP__)
#include "kernels/portable/vendor/amd_matrix.h"
#else
#include "kernels/portable/vendor/nvidia_matrix.h"
#endif

namespace opkiln::tile {

// A Tile of 16-bit elements, as the registers hold it.
using PackedTile = Vector<uint32_t, kRows * kColumns / 2>;

namespace detail {

template <typename T>
constexpr bool kUsesVolta = OPKILN_HAS_MMA_VOLTA && kIsSame<T, Half>;

// Volta's MMA and gfx11's WMMA want a whole row of an operand in each lane. The other instructions
// take a Tile as it is.
template <typename T>
constexpr bool kHasWholeRows = kUsesVolta<T> || OPKILN_HAS_WMMA_GFX11;

template <typename T, bool kIsLeft>
struct Operand {
  Vector<uint32_t, (kHasWholeRows<T> ? kSize : kRows * kColumns) / 2> words;

  // The row that this lane holds, where kHasWholeRows. On Volta, each set of eight lanes (a quad
  // pair) multiplies 8 rows of one operand by 8 of the other.
  OPKILN_DEVICE static uint32_t whole_row() {
    if (!OPKILN_HAS_MMA_VOLTA) return row(0);
    return kIsLeft ? row(lane_in_row() % 2) : lane_index() / 16 * 8 + lane_index() % 8;
  }

  OPKILN_DEVICE static Operand from(const PackedTile& own) {
    Operand result;
    if constexpr (kUsesVolta<T>) {
#pragma unroll
      for (uint32_t part = 0; part < kLanesPerRow; ++part) {
        const auto theirs = shuffle_xor(own, xor_mask_to(whole_row(), part));
        result.words[part] = whole_row() < 8 ? theirs[0] : theirs[2];
        result.words[kLanesPerRow + part] = whole_row() < 8 ? theirs[1] : theirs[3];
      }
    } else if constexpr (kHasWholeRows<T>) {
#if OPKILN_HAS_WMMA_GFX11
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t other = vendor::from_other_half(own[i]);
        result.words[i] = lane_in_row() ? other : own[i];
        result.words[4 + i] = lane_in_row() ? own[i] : other;
      }
#endif
    } else {
      result.words = own;
    }
    return result;
  }
};

}  // namespace detail

// The A and B fragments. Either may take twice a Tile's registers, so keep long-lived data in a
// Tile.
template <typename T>
using Left = detail::Operand<T, true>;
template <typename T>
using Right = detail::Operand<T, false>;

template <typename T>
OPKILN_DEVICE Left<T> left(const Tile<T>& tile) {
  return Left<T>::from(bit_cast<PackedTile>(tile));
}

template <typename T>
OPKILN_DEVICE Right<T> right(const Tile<T>& tile) {
  return Right<T>::from(bit_cast<PackedTile>(tile));
}

// Loads the tile at `corner` in shared memory, whose rows are aligned to 16 bytes. If `stride` is
// an odd multiple of 8, any eight neighbouring rows are free of bank conflicts.
template <typename T>
OPKILN_DEVICE Tile<T> load_shared(const T* corner, uint32_t stride) {
  detail::Runs<T> runs;
#pragma unroll
  for (uint32_t i = 0; i < kRows * kColumns; i += kRun) {
    const T* start = corner + row(i / kColumns) * stride + column(i % kColumns);
    runs[i / kRun] = opkiln::load_shared<kRun>(start);
  }
  return bit_cast<Tile<T>>(runs);
}

// Gives right(load_shared(corner, stride)) in fewer instructions: one ldmatrix, from Turing on.
template <typename T>
OPKILN_DEVICE Right<T> right_at(const T* corner, uint32_t stride) {
#if OPKILN_HAS_MMA
  Right<T> result;
  const uint32_t lane = lane_index();
  const T* start = corner + (lane / 16 * 8 + lane % 8) * stride + lane / 8 % 2 * 8;
  vendor::load_matrices<false>(start, &result.words[0]);
  return result;
#else
  if constexpr (detail::kHasWholeRows<T>) {
    return bit_cast<Right<T>>(opkiln::load_shared<kSize>(corner + Right<T>::whole_row() * stride));
  } else {
    return right(load_shared(corner, stride));
  }
#endif
}

// Loads the transpose of the tile at `corner` in shared memory, as a B fragment. Without
// ldmatrix.trans, the lanes gather one element at a time.
template <typename T>
OPKILN_DEVICE Right<T> transposed_right_at(const T* corner, uint32_t stride) {
#if OPKILN_HAS_MMA
  Right<T> result;
  const T* start = corner + lane_index() % 16 * stride + lane_index() / 16 * 8;
  vendor::load_matrices<true>(start, &result.words[0]);
  return result;
#else
  if constexpr (detail::kUsesVolta<T>) {
    Vector<T, kSize> whole;
#pragma unroll
    for (uint32_t k = 0; k < kSize; ++k) whole[k] = corner[k * stride + Right<T>::whole_row()];
    return bit_cast<Right<T>>(whole);
  } else {
    Tile<T> tile;
    for_each([&](uint32_t r, uint32_t c) { tile[r][c] = corner[column(c) * stride + row(r)]; });
    return right(tile);
  }
#endif
}

}  // namespace opkiln::tile
