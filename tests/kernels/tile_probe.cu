// Exercises each function of the tile layer once: a single warp chains two 16x16 MMAs, as attention
// does, and reduces the result's rows.
#include "kernels/portable/reduce.h"
#include "kernels/portable/tile.h"

namespace opkiln {

struct Operands {
  void *a, *b, *c;  // Each 16x16.
  float* result;    // [rows, 16]
  uint32_t rows;
};

// Computes (a * transpose(b)) * c, and subtracts each row's maximum.
template <typename T>
OPKILN_DEVICE void chain(const Operands& operands) {
  struct alignas(16) Staged {
    T b[16][24], c[16][24];
  }& staged = shared<Staged>();
  if (const uint32_t y = lane_index() / 2, x = lane_index() % 2 * 8; y < 16) {
    start_copy(&staged.b[y][x], static_cast<T*>(operands.b) + 16 * y + x, true);
    start_copy(&staged.c[y][x], static_cast<T*>(operands.c) + 16 * y + x, true);
  }
  finish_copies();
  block_barrier();

  const Tile<T> a = tile::load(Matrix<T>{static_cast<T*>(operands.a), 16, operands.rows, 16}, 0, 0);
  Tile<float> first = {}, second = {};
  tile::multiply_add(first, tile::left(a), tile::right_at(&staged.b[0][0], 24));
  tile::multiply_add(second, tile::left(tile::round_to<T>(first)),
                     tile::transposed_right_at(&staged.c[0][0], 24));
  for (auto& row : second.elements) {
    float largest = -kInfinity;
    for (const float value : row.elements) largest = max(largest, value);
    largest = tile::reduce_row(largest, Max{});
    for (float& value : row.elements) value -= largest;
  }
  tile::store(Matrix<float>{operands.result, 16, operands.rows, 16}, 0, 0, second);
}

OPKILN_KERNEL(chain_float16, kWaveSize, Operands) { chain<Half>(arguments); }
OPKILN_KERNEL(chain_bfloat16, kWaveSize, Operands) { chain<BFloat16>(arguments); }

}  // namespace opkiln
