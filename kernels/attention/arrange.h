// The kernel that runs before attention. It repacks a pair bias and a block-sparse layout into the
// order in which the main loop reads them, so that the loop deals with no strides, dtypes or edges.
// What is broadcast stays so, and each element is read many times.
//
// Each of those jobs is too short to be worth a launch, so they share one. A warp takes a tile of
// the pair bias, or the layout of one panel of rows.
#pragma once

#include "kernels/attention/walk.h"

namespace opkiln::attention {

constexpr uint32_t kArrangers = kStretchTiles * kWaveSize;
constexpr float kLargestHalf = 65504.0f;

// Loads the elements at `offsets`. No branch lies between the loads, so they overlap.
OPKILN_DEVICE Vector<uint32_t, kInLane> gather(const ArrangeBias& bias,
                                               const Vector<uint64_t, kInLane>& offsets) {
  const auto as = [&](uint32_t dtype) {
    Vector<uint32_t, kInLane> bits;
#pragma unroll
    for (uint32_t i = 0; i < kInLane; ++i) bits[i] = load_bits(bias.source, offsets[i], dtype);
    return bits;
  };
  return bias.source_dtype == kFloat32 ? as(kFloat32)
         : bias.source_dtype == kBool  ? as(kBool)
                                       : as(kFloat16);
}

// Writes the pair bias as rows of tiles in fragment order, so that a lane loads its part of a tile
// as one vector. Past its edges it repeats itself, which fills the tiles of a single row or column.
OPKILN_DEVICE void arrange_pairs(const ArrangeBias& bias, uint32_t block) {
  const uint32_t across = ceil_div(bias.columns, kStretch);
  uint32_t index = block;
  const uint32_t first = split_off(index, across * kStretchTiles) * tile::kSize;
  const uint64_t tile_row = uint64_t{index} * kStretchTiles + wave_index();
  const uint32_t top =
      split_off(index, ceil_div(bias.rows, kStretch)) * kStretch + wave_index() * tile::kSize;
  uint64_t start = split_off(index, bias.heads) * bias.head_stride;
  start += split_off(index, bias.sequences) * bias.sequence_stride;
  start += index * bias.batch_stride;
  Vector<uint64_t, kInLane> offsets;
  for_each([&](uint32_t r, uint32_t c) {
    const uint32_t y = smaller(top + tile::row(r), bias.rows - 1),
                   x = smaller(first + tile::column(c), bias.columns - 1);
    offsets[r * tile::kColumns + c] = start + y * bias.row_stride + x * bias.column_stride;
  });
  const auto bits = gather(bias, offsets);
  Vector<float, kInLane> values;
#pragma unroll
  for (uint32_t i = 0; i < kInLane; ++i) {
    values[i] = decode_bias(bits[i], bias.source_dtype, bias.lowest);
  }
  const uint64_t at = (tile_row * across * kStretch + first) * tile::kSize + lane_index() * kInLane;
  if (bias.dtype == kFloat32) {
    store(static_cast<float*>(bias.arranged) + at, values);
  } else if (bias.dtype == kFloat16) {
    const auto saturate = [](float x) {
      return is_finite(x) ? clamp(x, -kLargestHalf, kLargestHalf) : x;
    };
    store(static_cast<Half*>(bias.arranged) + at, round_to<Half>(map(saturate, values)));
  } else {
    store(static_cast<BFloat16*>(bias.arranged) + at, round_to<BFloat16>(values));
  }
}

struct Extent {
  uint32_t first, end;
};

// Returns a Step's bits for so many strips of rows, and one stretch of columns.
OPKILN_DEVICE uint32_t tiles_in(const Layout& layout, uint32_t head, Extent rows, Extent columns,
                                uint32_t strips) {
  const auto is_kept = [&](uint32_t y, uint32_t x) {
    const bool is_inside = (y < rows.end) & (x < columns.end);
    const uint64_t at = divide(y, layout.block_size) * layout.row_stride +
                        divide(x, layout.block_size) * layout.column_stride;
    return is_inside &
           (load(layout.address + head * layout.head_stride + (is_inside ? at : 0)) != 0);
  };
  // One block of the layout may cover them all. The band then hides what is past the edges.
  if (layout.block_size.value % kStretch == 0 && strips == kStretchTiles) {
    return is_kept(rows.first, columns.first) ? (1u << kStretchTiles * kStretchTiles) - 1 : 0;
  }
  uint32_t tiles = 0;
#pragma unroll 4
  for (uint32_t m = 0; m < strips; ++m) {
#pragma unroll
    for (uint32_t n = 0; n < kStretchTiles; ++n) {
      const uint32_t bit = is_kept(rows.first + m * tile::kSize, columns.first + n * tile::kSize);
      tiles |= bit << (m * kStretchTiles + n);
    }
  }
  return tiles;
}

// One warp makes the list for one panel of rows, in ascending order.
OPKILN_DEVICE void list_visits(const ListVisits& job, uint32_t block) {
  const uint32_t index = block * kStretchTiles + uniform_wave_index();
  uint32_t head = index;
  const uint32_t top = split_off(head, ceil_div(job.rows, job.panel)) * job.panel;
  if (head >= job.heads) return;
  uint32_t* list = job.arranged + uint64_t{index} * list_words(job.columns);
  uint32_t count = 0;
  for (uint32_t first = 0; first < ceil_div(job.columns, kStretch); first += kWaveSize) {
    const uint32_t stretch = first + lane_index();
    const uint32_t tiles = tiles_in(job.layout, head, {top, job.rows},
                                    {stretch * kStretch, job.columns}, job.panel / tile::kSize);

    const uint64_t votes = vendor::ballot(tiles != 0);
    const uint32_t in_lower_lanes = vendor::count_ones(votes & ((1ull << lane_index()) - 1));
    if (uint32_t* visit = list + 1 + 2 * (count + in_lower_lanes); tiles) {
      store(visit, stretch);
      store(visit + 1, tiles);
    }
    count += vendor::count_ones(votes);
  }
  if (lane_index() == 0) store(list, count);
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
  if (takes(list = jobs.visits) || takes(list = jobs.visits_by_key)) {
    return list_visits(list, block);
  }
  ArrangeBias bias;
  if (takes(bias = jobs.pairs) || takes(bias = jobs.pairs_by_key)) arrange_pairs(bias, block);
}

}  // namespace opkiln::attention
