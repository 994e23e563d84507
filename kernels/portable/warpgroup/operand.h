// A matrix in shared memory, laid out as a bulk copy writes it and a wgmma reads it. Only for GPUs
// with OPKILN_HAS_BULK_COPY and OPKILN_HAS_WGMMA.
//
// It is cut into boxes of up to 64 columns, one after another. Within a box, each 16 bytes of a row
// change places by the row's index, as in tile/swizzled.h, so that no read has a bank conflict.
#pragma once

#include "kernels/portable/tile/gemm.h"
#include "kernels/portable/warpgroup/warpgroup.h"

namespace opkiln::warpgroup {

template <uint32_t kHeight, uint32_t kWidth>
class alignas(1024) Operand {
 public:
  static constexpr uint32_t kBoxColumns = kWidth < 64 ? kWidth : 64, kBytes = 2 * kHeight * kWidth;
  static_assert(kBoxColumns == 32 || kBoxColumns == 64);

  // What a GEMM reads. It sums along the rows or, if kIsDown, down the columns.
  template <bool kIsDown>
  struct View {
    static constexpr bool kIsTransposed = kIsDown;
    uint32_t corner;  // The low word of the first tile's descriptor.

    // Returns the descriptor of the k-th 16 terms. Its fields count in 16 bytes: the address, the
    // stride between boxes, and that between groups of eight rows. The top two bits are the
    // swizzle.
    OPKILN_DEVICE uint64_t operator[](uint32_t k) const {
      constexpr uint64_t kHigh = 8 * kRowBytes / 16 | (kRowBytes == 128 ? 1u : 2u) << 30;
      const uint32_t first = k * tile::kSize;
      return kHigh << 32 | (corner + (kIsDown ? offset(first, 0) : offset(0, first)) / 16);
    }
  };

  // The rows from `top` on, a multiple of 8, and the columns from `left` on, where a box begins.
  OPKILN_DEVICE View<false> along(uint32_t top = 0) const { return {describe(top, 0)}; }
  OPKILN_DEVICE View<true> down(uint32_t left = 0) const { return {describe(0, left)}; }

  // One lane calls this. The map's box has kHeight rows and kBoxColumns columns.
  OPKILN_DEVICE void start_copy(const TensorMap& map, Corner corner, uint64_t* barrier) {
#pragma unroll
    for (uint32_t x = 0; x < kWidth; x += kBoxColumns, corner.column += kBoxColumns) {
      vendor::start_bulk_copy(bytes_ + offset(0, x), map, corner, barrier);
    }
  }

  // Writes a warp's strip of 16 rows, which a GEMM may read after a barrier.
  template <typename T>
  OPKILN_DEVICE void store(uint32_t top,
                           const tile::InRegisters<T, 1, kWidth / tile::kSize>& strip) {
    static_assert(kRowBytes == 128);
    const uint32_t lane = lane_index(), y = top + lane / 16 * 8 + lane % 8;
    const uint32_t own = offset(y, lane / 8 % 2 * tile::kChunk) ^ lane % 8 * 16;
#pragma unroll
    for (uint32_t x = 0; x < kWidth; x += tile::kSize) {
      vendor::store_matrices(bytes_ + (own ^ 2 * (x % kBoxColumns)) + x / kBoxColumns * kBoxBytes,
                             &strip.tiles[0][x / tile::kSize][0]);
    }
    vendor::publish_stores();
  }

 private:
  static constexpr uint32_t kRowBytes = 2 * kBoxColumns, kBoxBytes = kHeight * kRowBytes;

  // This is before the swizzle, which the hardware applies to the whole address.
  OPKILN_DEVICE static uint32_t offset(uint32_t y, uint32_t x) {
    return x / kBoxColumns * kBoxBytes + y * kRowBytes + 2 * (x % kBoxColumns);
  }

  OPKILN_DEVICE uint32_t describe(uint32_t y, uint32_t x) const {
    return (vendor::shared_address(bytes_) + offset(y, x)) / 16 + (kBoxBytes / 16 << 16);
  }

  char bytes_[kBytes];
};

}  // namespace opkiln::warpgroup
