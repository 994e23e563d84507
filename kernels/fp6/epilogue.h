// Adds up the sums of a block's warps in a fixed order, and applies the scales and the bias.
#pragma once

#include "kernels/fp6/panel.h"

namespace opkiln::fp6 {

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
    if (thread_index() >= kPanel * rows() || channel >= job_.weights.channels) return;
    const uint32_t bias = job_.bias ? load(static_cast<const T*>(job_.bias) + channel).bits : 0;
    memory().scales[thread_index()] = scale_of(job_.weights, channel);
    memory().biases[thread_index()] = widen(T{static_cast<uint16_t>(opaque(bias))});
  }

  // The sums are transposed through shared memory (LDS), so that neighbouring threads add up and
  // store neighbouring channels.
  OPKILN_DEVICE void finish(const Sums& sums, float factor) const {
    auto& partials = memory().partials[wave_index()];
#pragma unroll
    for (uint32_t pass = 0; pass < kPanel / kInPass; ++pass) {
      if (pass > 0) block_barrier();
#pragma unroll
      for (uint32_t x = 0; x < kInPass; x += tile::kSize) {
        tile::for_each([&](uint32_t r, uint32_t c) {
          partials[tile::column(c)][x + tile::row(r)] =
              sums[(pass * kInPass + x) / tile::kSize][r][c];
        });
      }
      block_barrier();
#pragma unroll
      for (uint32_t first = 0; first < tile::kSize; first += kThreads / kInPass) {
        const uint32_t token = first + thread_index() / kInPass, x = thread_index() % kInPass;
        if (first_token_ + token >= job_.tokens) break;
        write(totals_of(token, x), factor, first_token_ + token, pass * kInPass + x);
      }
    }
  }

 private:
  // All 64 channels at once would fill the LDS of AMD's GPUs.
  static constexpr uint32_t kInPass = 32, kWaves = kThreads / kWaveSize;

  struct Memory {
    // The padding spreads a warp's stores over all the banks, or over half of them with WMMA.
    float partials[kWaves][tile::kSize][kInPass + 4];
    float scales[kThreads], biases[kThreads];
  };
  OPKILN_DEVICE static Memory& memory() { return shared<Memory>(); }

  OPKILN_DEVICE uint32_t rows() const { return 1 << job_.row_bits; }

  // Returns one total for each of the block's rows of panels, followed by leftovers. A warp's row
  // is in the low bits of its index, so each fold adds warps of the same row.
  OPKILN_DEVICE Vector<float, kWaves> totals_of(uint32_t token, uint32_t x) const {
    Vector<float, kWaves> totals;
#pragma unroll
    for (uint32_t wave = 0; wave < kWaves; ++wave) totals[wave] = memory().partials[wave][token][x];
#pragma unroll
    for (uint32_t half = kWaves / 2; half > 0; half /= 2) {
#pragma unroll
      for (uint32_t wave = 0; wave < kWaves / 2; ++wave) {
        if (wave < half && half >= rows()) totals[wave] += totals[wave + half];
      }
    }
    return totals;
  }

  OPKILN_DEVICE void write(const Vector<float, kWaves>& totals, float factor, uint32_t token,
                           uint32_t x) const {
    T* output = static_cast<T*>(job_.output) + uint64_t{token} * job_.weights.channels + top_;
#pragma unroll
    for (uint32_t row = 0; row < kMostRows; ++row, x += kPanel) {
      if (row >= rows() || top_ + x >= job_.weights.channels) return;
      const float result = fma(totals[row] * factor, memory().scales[x], memory().biases[x]);
      store(output + x, round_to<T>(result));
    }
  }

  const Fp6Linear& job_;
  uint32_t top_, first_token_;
};

}  // namespace opkiln::fp6
