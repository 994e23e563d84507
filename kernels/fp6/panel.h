// A panel of FP6 weights with the inputs of 16 tokens, as a warp holds them, and how it loads them.
#pragma once

#include "kernels/fp6/packing.h"
#include "kernels/portable/tile.h"

namespace opkiln::fp6 {

constexpr uint32_t kPartsInLane = kParts / tile::kLanesPerRow;

// One T for each part (see packing.h) of each of the rows that a lane holds.
template <typename T>
using InLane = Vector<Vector<T, kPartsInLane>, tile::kRows>;

// Calls `function(r, i)` for each of the lane's rows r and each of its parts i.
template <typename Function>
OPKILN_DEVICE void for_each_part(Function function) {
#pragma unroll
  for (uint32_t at = 0; at < tile::kRows * kPartsInLane; ++at) {
    function(at / kPartsInLane, at % kPartsInLane);
  }
}

struct Panel {
  // Eight inputs. Clang would unpack 16-bit values where it loads them, and so wait at once.
  using Run = detail::Word<kWidestAccess>::Type;

  InLane<Codes> codes;
  InLane<Vector<Run, 2>> inputs;

  // Has the wait for these loads come before the next panel's start. Those are behind a branch,
  // past which both clang and ptxas can only wait for every load in flight.
  OPKILN_DEVICE void wait() const {
    wait_for(bit_cast<Vector<uint32_t, sizeof(Panel) / 4>>(*this));
  }
};

// A warp's sums for the 64 channels of a panel, whose columns are the tokens.
using Sums = Vector<Tile<float>, kQuarters>;

// Loads every `step`-th panel of one row, from right to left. Only the first can then reach past
// the last feature, and the others need no checks. Tokens past the last one repeat it.
class PanelReader {
 public:
  OPKILN_DEVICE PanelReader(const Fp6Linear& job, uint32_t first_token, uint32_t row,
                            uint32_t column, uint32_t step)
      : job_(job),
        codes_(job.weights, row * panels_across(job.weights) + column),
        inputs_(static_cast<const char*>(job.input) +
                kItemBytes * (uint64_t{first_token} * job.input_stride + column * kPanel)),
        step_(step),
        features_(job.weights.features - column * kPanel),
        codes_offset_(Codes::offset_of(tile::row(0), first_part())) {
    const uint32_t last = job.tokens - first_token - 1;
#pragma unroll
    for (uint32_t r = 0; r < tile::kRows; ++r) {
      const uint32_t token = tile::row(r) < last ? tile::row(r) : last;
      input_offsets_[r] = kItemBytes * (token * job.input_stride + start_of(first_part(), 0));
    }
  }

  OPKILN_DEVICE Panel first() const {
    return read([&](uint32_t feature) { return feature < features_; });
  }

  OPKILN_DEVICE Panel next() {
    codes_.first -= step_ * job_.weights.first.stride;
    codes_.others -= step_ * job_.weights.others.stride;
    inputs_ -= step_ * kPanel * kItemBytes;
    // Clang would otherwise widen the offsets once, and add them in 64 bits for every load.
    codes_offset_ = opaque(codes_offset_);
    input_offsets_ = opaque(input_offsets_);
    return read([](uint32_t) { return true; });
  }

 private:
  static constexpr uint32_t kItemBytes = 2;

  OPKILN_DEVICE static uint32_t first_part() { return tile::lane_in_row() * kPartsInLane; }

  template <typename Predicate>
  OPKILN_DEVICE Panel read(Predicate exists) const {
    Panel panel = {};
    for_each_part([&](uint32_t r, uint32_t i) {
      panel.codes[r][i] =
          Codes::at(codes_, codes_offset_, Codes::offset_of(tile::row_offset(r), i));
    });
    for_each_part([&](uint32_t r, uint32_t i) {
#pragma unroll
      for (uint32_t run = 0; run < 2; ++run) {
        const char* address = inputs_ + input_offsets_[r] + kItemBytes * start_of(i, run);
        if (exists(start_of(first_part() + i, run))) {
          panel.inputs[r][i][run] = load(reinterpret_cast<const Panel::Run*>(address));
        }
      }
    });
    return panel;
  }

  const Fp6Linear& job_;
  // These are the same in the whole warp.
  PanelAddress codes_;
  const char* inputs_;
  uint32_t step_, features_;

  uint32_t codes_offset_;
  Vector<uint32_t, tile::kRows> input_offsets_;
};

}  // namespace opkiln::fp6
