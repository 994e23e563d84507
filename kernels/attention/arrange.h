// The kernels that run before attention. They repack the biases and the block-sparse layout into
// the order in which the main loop reads them, so that the loop deals with no strides, dtypes or
// edges. These inputs are small beside the scores, and each is read many times.
//
// A block takes 64 keys of the mask bias, or 64x64 elements of the pair bias with a warp for each
// 16 rows. One warp indexes the layout for each panel of rows.
#pragma once

#include "kernels/attention/arguments.h"
#include "kernels/portable/tile.h"

namespace opkiln::attention {

constexpr uint32_t kPanelTiles = kPanel / tile::kSize;
constexpr uint32_t kThreads = kPanelTiles * kWaveSize;  // A warp takes 16 rows.
constexpr uint32_t kTileElements = tile::kSize * tile::kSize;

OPKILN_DEVICE uint32_t panels_of(uint32_t length) { return (length + kPanel - 1) / kPanel; }
OPKILN_DEVICE uint32_t padded(uint32_t length) { return panels_of(length) * kPanel; }

// Masks are often the lowest number of their dtype. The sum of two such, times log2(e), must stay
// finite: in torch, a row that has nothing else gives an average, and only -inf gives zeros.
constexpr float kLargestBias = 0x1p125f, kLargestHalf = 65504.0f;
OPKILN_DEVICE float saturated(float x, float limit) {
  return is_finite(x) ? clamp(x, -limit, limit) : x;
}

OPKILN_DEVICE float element_of(const ArrangeBias& bias, uint32_t matrix, uint32_t row,
                               uint32_t column) {
  const uint64_t at = matrix / bias.inner * bias.outer_stride +
                      matrix % bias.inner * bias.inner_stride + row * bias.row_stride +
                      column * bias.column_stride;
  if (bias.source_dtype == kFloat32) return load(static_cast<const float*>(bias.source) + at);
  const uint16_t bits = load(static_cast<const uint16_t*>(bias.source) + at);
  return bias.source_dtype == kFloat16 ? widen(Half{bits}) : widen(BFloat16{bits});
}

// Writes the mask bias as padded rows of fp32, times log2(e). It masks the padding with -inf, and
// so is run even when there is no bias.
OPKILN_DEVICE void arrange_mask(const ArrangeBias& bias) {
  const uint32_t panels = panels_of(bias.columns);
  const uint32_t key = block_index() % panels * kPanel + thread_index();
  float value = key < bias.columns ? 0.0f : -kInfinity;
  if (key < bias.columns && bias.source) value = element_of(bias, block_index() / panels, 0, key);
  float* to = static_cast<float*>(bias.arranged) + uint64_t{block_index()} * kPanel;
  store(to + thread_index(), Vector<float, 1>{saturated(value, kLargestBias) * kLog2E});
}

// Writes the pair bias as padded rows of tiles in fragment order, so that a lane loads its part of
// a tile as one vector.
OPKILN_DEVICE void arrange_pairs(const ArrangeBias& bias) {
  const uint32_t across = panels_of(bias.columns), down = panels_of(bias.rows);
  const uint32_t panel_row = block_index() / across, matrix = panel_row / down;
  const uint32_t top = panel_row % down * kPanel + wave_index() * tile::kSize;
  const float limit = bias.dtype == kFloat16 ? kLargestHalf : kLargestBias;
  const uint64_t tile_row = uint64_t{panel_row} * kPanelTiles + wave_index();
#pragma unroll 1
  for (uint32_t i = 0; i < kPanelTiles; ++i) {
    const uint32_t tile_column = block_index() % across * kPanelTiles + i;
    Vector<float, kTileElements / kWaveSize> values = {};
    tile::for_each([&](uint32_t r, uint32_t c) {
      const uint32_t y = top + tile::row(r), x = tile_column * tile::kSize + tile::column(c);
      if (y < bias.rows && x < bias.columns) {
        values[r * tile::kColumns + c] = saturated(element_of(bias, matrix, y, x), limit);
      }
    });
    const uint64_t at = (tile_row * across * kPanelTiles + tile_column) * kTileElements +
                        lane_index() * (kTileElements / kWaveSize);
    if (bias.dtype == kFloat16) {
      store(static_cast<Half*>(bias.arranged) + at, round_to<Half>(values));
    } else {
      store(static_cast<BFloat16*>(bias.arranged) + at, round_to<BFloat16>(values));
    }
  }
}

// An active block of the layout: a panel of columns, with a bit for each of its 4x4 tiles that is
// attended to.
struct Visit {
  uint16_t tiles, panel;

  OPKILN_DEVICE uint32_t tiles_of_wave() const { return tiles >> wave_index() * kPanelTiles & 15; }
};

// A list holds its length, and then has room for one Visit to each panel.
OPKILN_DEVICE uint32_t list_words(uint32_t columns) { return 1 + panels_of(columns); }

// One warp makes the list for one panel of rows, in ascending order, with a prefix sum over its
// lanes.
OPKILN_DEVICE void list_visits(const ListVisits& job) {
  const uint32_t down = panels_of(job.rows), top = block_index() % down * kPanel;
  const uint8_t* layout = job.layout + block_index() / down * job.head_stride;
  uint32_t* list = job.visits + uint64_t{block_index()} * list_words(job.columns);
  uint32_t count = 0;
  for (uint32_t first = 0; first < panels_of(job.columns); first += kWaveSize) {
    const uint32_t panel = first + lane_index();
    uint32_t tiles = 0;
#pragma unroll
    for (uint32_t i = 0; i < kPanelTiles * kPanelTiles; ++i) {
      const uint32_t y = top + i / kPanelTiles * tile::kSize;
      const uint32_t x = panel * kPanel + i % kPanelTiles * tile::kSize;
      const uint64_t at =
          y / job.block_size * job.row_stride + x / job.block_size * job.column_stride;
      if (y < job.rows && x < job.columns) tiles |= (load(layout + at) != 0) << i;
    }

    uint32_t in_lower_lanes = 0, in_wave = tiles != 0;
#pragma unroll
    for (uint32_t mask = 1; mask < kWaveSize; mask *= 2) {
      const uint32_t others = shuffle_xor(in_wave, mask);
      in_lower_lanes += lane_index() & mask ? others : 0;
      in_wave += others;
    }
    const Visit visit = {static_cast<uint16_t>(tiles), static_cast<uint16_t>(panel)};
    if (tiles) store(list + 1 + count + in_lower_lanes, bit_cast<Vector<uint32_t, 1>>(visit));
    count += in_wave;
  }
  if (lane_index() == 0) store(list, Vector<uint32_t, 1>{count});
}

}  // namespace opkiln::attention
