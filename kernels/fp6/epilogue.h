// Adds up the sums of a block's warps in a fixed order, and applies the scales and the bias.
#pragma once

#include "kernels/fp6/panel.h"
#include "kernels/portable/uniform.h"

namespace opkiln::fp6 {

// A warp's share of its block's work: one of the rows of panels, and every `splits`-th panel there.
template <uint32_t kWaves>
struct Share {
  uint32_t row_bits, wave, row, split, splits;

  OPKILN_DEVICE explicit Share(const Fp6Linear& job)
      : row_bits(job.row_bits),
        wave(uniform_wave_index()),
        row(wave & ((1 << row_bits) - 1)),
        split(wave >> row_bits),
        splits(kWaves >> row_bits) {}

  OPKILN_DEVICE uint32_t wave_of(uint32_t a_split) const { return a_split << row_bits | row; }

  // The warp's panels in a row of `across`. A division by `splits` would delay the first load.
  OPKILN_DEVICE uint32_t count_of(uint32_t across) const {
    return ((across + splits - 1 - split) << row_bits) / kWaves;
  }
};

template <typename T, uint32_t kThreads>
class Epilogue {
 public:
  // Each thread fetches one channel's scale and bias.
  static constexpr uint32_t kMostRows = kThreads / kPanel;

  OPKILN_DEVICE Epilogue(const Fp6Linear& job, uint32_t first_row, uint32_t first_token)
      : job_(job), top_(first_row * kPanel), first_token_(first_token) {}

  // Call this before the main loop, when the trip to memory is shared with the first panel's.
  OPKILN_DEVICE void fetch() const {
    const uint32_t channel = top_ + thread_index();
    if (thread_index() >= kPanel << job_.row_bits || channel >= job_.weights.channels) return;
    const uint32_t bias = job_.bias ? load(static_cast<const T*>(job_.bias) + channel).bits : 0;
    memory().scales[thread_index()] = scale_of(job_.weights, channel);
    memory().biases[thread_index()] = widen(T{static_cast<uint16_t>(opaque(bias))});
  }

  // The warps of a row deal out the registers of its sums, and each adds up its share over all of
  // them. Every lane keeps to its own elements, so no two share a bank of the shared memory (LDS).
  OPKILN_DEVICE void finish(const Sums& sums, float factor) const {
    const auto passes = bit_cast<Vector<Vector<float, kInPass>, kPasses>>(sums);
    const Share<kWaves> share(job_);
    auto& partials = memory().partials;
#pragma unroll
    for (uint32_t pass = 0; pass < kPasses; ++pass) {
      if (pass > 0) block_barrier();
#pragma unroll
      for (uint32_t i = 0; i < kInPass; ++i)
        partials[share.wave][i][lane_index()] = passes[pass][i];
      block_barrier();
#pragma unroll 1
      for (uint32_t i = share.split; i < kInPass; i += share.splits) {
        float total = 0.0f;
#pragma unroll 4
        for (uint32_t split = 0; split < share.splits; ++split) {
          total += partials[share.wave_of(split)][i][lane_index()];
        }
        write(total * factor, share.row, pass * kInPass + i);
      }
    }
  }

 private:
  // All at once, the sums would fill the LDS of AMD's GPUs.
  static constexpr uint32_t kPasses = 2, kInTile = tile::kRows * tile::kColumns;
  static constexpr uint32_t kInPass = kQuarters * kInTile / kPasses, kWaves = kThreads / kWaveSize;

  struct Memory {
    float partials[kWaves][kInPass][kWaveSize];
    float scales[kThreads], biases[kThreads];
  };
  OPKILN_DEVICE static Memory& memory() { return shared<Memory>(); }

  // Writes the result that stands at `index` of this lane's sums.
  OPKILN_DEVICE void write(float total, uint32_t row, uint32_t index) const {
    const uint32_t quarter = index / kInTile, r = index / tile::kColumns % tile::kRows;
    const uint32_t x = row * kPanel + quarter * tile::kSize + tile::row(r);
    const uint32_t token = first_token_ + tile::column(index % tile::kColumns);
    if (token >= job_.tokens || top_ + x >= job_.weights.channels) return;
    T* output = static_cast<T*>(job_.output) + uint64_t{token} * job_.weights.channels + top_ + x;
    store(output, Vector<T, 1>{round_to<T>(fma(total, memory().scales[x], memory().biases[x]))});
  }

  const Fp6Linear& job_;
  uint32_t top_, first_token_;
};

}  // namespace opkiln::fp6
