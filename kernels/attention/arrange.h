// The kernel that runs before attention. It repacks the biases and the block-sparse layout into
// the order in which the main loop reads them, so that the loop deals with no strides, dtypes or
// edges. These inputs are small beside the scores, and each is read many times.
//
// Each of those jobs is too short to be worth a launch, so they share one. A block takes keys of
// the mask bias with a thread for each, or 64x64 elements of the pair bias with a warp for each 16
// rows, or the layout of one panel of rows.
#pragma once

#include "kernels/attention/arguments.h"
#include "kernels/portable/tile.h"

namespace opkiln::attention {

constexpr uint32_t kPanelTiles = kPanel / tile::kSize;
constexpr uint32_t kThreads = kPanelTiles * kWaveSize;  // A warp takes 16 rows.
constexpr uint32_t kTileElements = tile::kSize * tile::kSize;
constexpr uint32_t kInLane = kTileElements / kWaveSize;  // A lane's elements of a tile.

OPKILN_DEVICE uint32_t panels_of(uint32_t length) { return (length + kPanel - 1) / kPanel; }
OPKILN_DEVICE uint32_t padded(uint32_t length) { return panels_of(length) * kPanel; }

// Masks are often the lowest number of their dtype. The sum of two such, times log2(e), must stay
// finite: in torch, a row that has nothing else gives an average, and only -inf gives zeros.
constexpr float kLargestBias = 0x1p125f, kLargestHalf = 65504.0f;
OPKILN_DEVICE float saturated(float x, float limit) {
  return is_finite(x) ? clamp(x, -limit, limit) : x;
}

OPKILN_DEVICE uint64_t start_of(const ArrangeBias& bias, uint32_t matrix) {
  return matrix / bias.inner * bias.outer_stride + matrix % bias.inner * bias.inner_stride;
}

// Loads the elements at `offsets`. No branch lies between the loads, so they overlap.
template <uint32_t kCount>
OPKILN_DEVICE Vector<float, kCount> gather(const ArrangeBias& bias,
                                           const Vector<uint64_t, kCount>& offsets) {
  const auto from = [&](const auto* source) {
    Vector<float, kCount> values;
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) values[i] = widen(load(source + offsets[i]));
    return values;
  };
  if (bias.source_dtype == kFloat32) return from(static_cast<const float*>(bias.source));
  if (bias.source_dtype == kFloat16) return from(static_cast<const Half*>(bias.source));
  return from(static_cast<const BFloat16*>(bias.source));
}

// Writes the mask bias as padded rows of fp32, times log2(e). It masks the padding with -inf.
OPKILN_DEVICE void arrange_mask(const ArrangeBias& bias, uint32_t block) {
  const uint32_t across = (bias.columns + kThreads - 1) / kThreads, row = block / across;
  const uint32_t key = block % across * kThreads + thread_index();
  if (key >= padded(bias.columns)) return;
  const uint64_t at = start_of(bias, row) + key * bias.column_stride;
  const float value = key < bias.columns ? gather<1>(bias, {at})[0] : -kInfinity;
  float* to = static_cast<float*>(bias.arranged) + uint64_t{row} * padded(bias.columns);
  store(to + key, Vector<float, 1>{saturated(value, kLargestBias) * kLog2E});
}

// Writes the pair bias as padded rows of tiles in fragment order, so that a lane loads its part of
// a tile as one vector.
OPKILN_DEVICE void arrange_pairs(const ArrangeBias& bias, uint32_t block) {
  const uint32_t across = panels_of(bias.columns), down = panels_of(bias.rows);
  const uint32_t panel_row = block / across;
  const uint64_t start = start_of(bias, panel_row / down);
  const uint32_t top = panel_row % down * kPanel + wave_index() * tile::kSize;
  const float limit = bias.dtype == kFloat16 ? kLargestHalf : kLargestBias;
  const uint64_t tile_row = uint64_t{panel_row} * kPanelTiles + wave_index();
#pragma unroll 1
  for (uint32_t i = 0; i < kPanelTiles; ++i) {
    const uint32_t tile_column = block % across * kPanelTiles + i;
    Vector<bool, kInLane> is_inside;
    Vector<uint64_t, kInLane> offsets;
    tile::for_each([&](uint32_t r, uint32_t c) {
      const uint32_t y = top + tile::row(r), x = tile_column * tile::kSize + tile::column(c);
      const uint32_t j = r * tile::kColumns + c;
      is_inside[j] = y < bias.rows && x < bias.columns;
      offsets[j] = is_inside[j] ? start + y * bias.row_stride + x * bias.column_stride : start;
    });
    Vector<float, kInLane> values = gather(bias, offsets);
#pragma unroll
    for (uint32_t j = 0; j < kInLane; ++j) {
      values[j] = is_inside[j] ? saturated(values[j], limit) : 0.0f;
    }
    const uint64_t at =
        (tile_row * across * kPanelTiles + tile_column) * kTileElements + lane_index() * kInLane;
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
OPKILN_DEVICE void list_visits(const ListVisits& job, uint32_t block) {
  if (wave_index() != 0) return;
  const uint32_t down = panels_of(job.rows), top = block % down * kPanel;
  const uint8_t* layout = job.layout + block / down * job.head_stride;
  uint32_t* list = job.arranged + uint64_t{block} * list_words(job.columns);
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

// The lists come first, because their blocks take longest.
OPKILN_DEVICE void arrange(const Arrange& jobs) {
  uint32_t block = block_index();
  // Whether this block is the job's. If it is not, `block` goes on to count from the next job.
  const auto takes = [&](const auto& job) {
    if (block < job.blocks) return true;
    block -= job.blocks;
    return false;
  };
  ListVisits list;
  ArrangeBias bias;
  if (takes(list = jobs.visits) || takes(list = jobs.visits_by_key)) {
    list_visits(list, block);
  } else if (takes(bias = jobs.pairs) || takes(bias = jobs.pairs_by_key)) {
    arrange_pairs(bias, block);
  } else {
    arrange_mask(jobs.mask, block);
  }
}

}  // namespace opkiln::attention
