// Warp-level matrix multiply-accumulate (MMA) on 16x16 tiles, on NVIDIA's tensor cores and AMD's
// matrix cores (MFMA and WMMA). docs/kernels.md has a guide.
//
// A Tile is what CUDA calls a fragment: a warp holds the 16x16 matrix, and each lane has a part of
// it in registers. All lanes of the warp must call the functions here together.
#pragma once

#include "kernels/portable/tile/product.h"

namespace opkiln {

// A row-major matrix in global memory. Its rows are aligned to 16 bytes, `stride` counts elements,
// and `columns` is a multiple of 8.
template <typename T>
struct Matrix {
  T* address;
  uint64_t stride;
  uint32_t rows, columns;

  OPKILN_DEVICE bool has(uint32_t row, uint32_t column) const {
    return row < rows && column < columns;
  }
  OPKILN_DEVICE T* at(uint32_t row, uint32_t column) const {
    return address + row * stride + column;
  }
};

namespace tile {

// Reduces one value from each of the lanes that hold a row. All of those lanes get the same bits.
template <typename Combine>
OPKILN_DEVICE float reduce_row(float value, Combine combine) {
#if defined(OPKILN_PERMUTES_QUADS)
  value = combine(value,
                  bit_cast<float>(vendor::permute_quad<0b10'11'00'01>(bit_cast<uint32_t>(value))));
  return combine(value,
                 bit_cast<float>(vendor::permute_quad<0b01'00'11'10>(bit_cast<uint32_t>(value))));
#else
#pragma unroll
  for (uint32_t mask = 1; mask < kLanesPerRow; mask *= 2) {
    value = combine(value, shuffle_xor(value, mask * kLaneStride));
  }
  return value;
#endif
}

template <typename T>
OPKILN_DEVICE Tile<T> round_to(const Tile<float>& tile) {
  return bit_cast<Tile<T>>(opkiln::round_to<T>(bit_cast<Vector<float, kRows * kColumns>>(tile)));
}

template <typename T>
OPKILN_DEVICE Tile<float> widen(const Tile<T>& tile) {
  return bit_cast<Tile<float>>(opkiln::widen(bit_cast<Vector<T, kRows * kColumns>>(tile)));
}

// Loads the tile whose first element is at (top, left). Elements outside the matrix are zeros.
template <typename T>
OPKILN_DEVICE Tile<T> load(const Matrix<T>& matrix, uint32_t top, uint32_t left) {
  // The runs are held as words. Across the branch, nvcc would unpack 16-bit values one by one, and
  // so wait for each load at once.
  constexpr uint32_t kBytes = sizeof(T) * kRun, kInWord = kBytes < 4 ? kBytes : 4;
  using Words = Vector<typename opkiln::detail::Word<kInWord>::Type, kBytes / kInWord>;
  Vector<Words, kRows * kColumns / kRun> runs = {};
#pragma unroll
  for (uint32_t i = 0; i < kRows * kColumns; i += kRun) {
    const uint32_t y = top + row(i / kColumns), x = left + column(i % kColumns);
    if (matrix.has(y, x)) runs[i / kRun] = bit_cast<Words>(opkiln::load<kRun>(matrix.at(y, x)));
  }
  return bit_cast<Tile<T>>(runs);
}

// Stores the tile at (top, left), leaving out the elements that fall outside the matrix.
template <typename T>
OPKILN_DEVICE void store(const Matrix<T>& matrix, uint32_t top, uint32_t left, Tile<T> tile) {
#pragma unroll
  for (uint32_t i = 0; i < kRows * kColumns; i += kRun) {
    const uint32_t y = top + row(i / kColumns), x = left + column(i % kColumns);
    if (matrix.has(y, x)) opkiln::store(matrix.at(y, x), bit_cast<detail::Runs<T>>(tile)[i / kRun]);
  }
}

}  // namespace tile
}  // namespace opkiln
