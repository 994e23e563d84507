// A linear layer with FP6 weights and 16-bit activations (weight-only quantization, W6A16):
//
//   output = input * transpose(codes * scales) + bias
//
// With few tokens, the layer's time is that of reading its weights, so fp6_linear is a GEMM that
// dequantizes them in registers. A block takes 16 tokens and a few rows of panels, so many that one
// round of blocks covers the matrix. The warps of a row take turns along the features (split-K
// within a block), and their sums are added in a fixed order, so results are bitwise deterministic.
//
// With many tokens, fp6_decode dequantizes the matrix, and torch does the GEMM.
#include "kernels/fp6/epilogue.h"
#include "kernels/fp6/matrix_cores.h"
#include "kernels/fp6/vector_unit.h"
#include "kernels/portable/uniform.h"

namespace opkiln::fp6 {

// Volta and Turing multiply bf16 with FMAs, for which a thread needs more than 128 registers.
constexpr bool kLacksBf16Mma = OPKILN_HAS_MMA_VOLTA || (OPKILN_HAS_MMA && !OPKILN_HAS_MMA_K16);
constexpr uint32_t kThreads = kLacksBf16Mma ? 256 : 512;
constexpr uint32_t kWaves = kThreads / kWaveSize;

// A warp's share of its block's work: one of the rows of panels, and every `splits`-th panel there.
struct Share {
  uint32_t row_bits, row, split, splits;

  OPKILN_DEVICE Share(const Fp6Linear& job, uint32_t wave)
      : row_bits(job.row_bits),
        row(wave & ((1 << row_bits) - 1)),
        split(wave >> row_bits),
        splits(kWaves >> row_bits) {}

  // The warp's panels in a row of `across`. A division by `splits` would delay the first load.
  OPKILN_DEVICE uint32_t count_of(uint32_t across) const {
    return ((across + splits - 1 - split) << row_bits) / kWaves;
  }
};

// Multiplies `count` panels, of which `current` is the first. Each arrives during the products of
// the one before. Nothing here waits for another warp.
template <typename Gemm>
OPKILN_DEVICE Sums multiply(PanelReader reader, Panel current, uint32_t count) {
  Gemm gemm;
  if constexpr (OPKILN_HAS_MATRIX_CORES) {
    // Two sets of registers take turns, which saves a move for each register and step.
    const auto step = [&](const Panel& panel, Panel& next) {
      panel.wait();
      if (--count > 0) next = reader.next();
      gemm.add(panel);
    };
    Panel other;
#pragma unroll 1
    while (count > 0) {
      step(current, other);
      if (count > 0) step(other, current);
    }
  } else {
    // Here the moves are few beside the FMAs, whose code is too long to have twice.
#pragma unroll 1
    while (count > 0) {
      current.wait();
      const Panel panel = current;
      current = --count > 0 ? reader.next() : Panel{};
      gemm.add(panel);
    }
  }
  return gemm.finish();
}

template <typename T, typename Gemm>
OPKILN_DEVICE void linear_with(const Fp6Linear& job) {
  const uint32_t token_tiles = (job.tokens + tile::kSize - 1) / tile::kSize;
  const uint32_t first_token = block_index() % token_tiles * tile::kSize;
  const uint32_t first_row = block_index() / token_tiles << job.row_bits;
  const Share share(job, uniform_wave_index());
  const uint32_t row = first_row + share.row, across = panels_across(job.weights);
  const uint32_t count = row * kPanel < job.weights.channels ? share.count_of(across) : 0;

  const PanelReader reader(job, first_token, row, across - 1 - share.split, share.splits);
  const Panel first = count > 0 ? reader.first() : Panel{};
  const Epilogue<T, kThreads> epilogue(job, first_row, first_token);
  epilogue.fetch();
  epilogue.finish(multiply<Gemm>(reader, first, count), Gemm::kFactor);
}

template <typename T>
OPKILN_DEVICE void linear(const Fp6Linear& job) {
  if constexpr (OPKILN_HAS_MATRIX_CORES) {
    linear_with<T, MatrixCoreGemm<T>>(job);
  } else if (job.tokens <= 2) {
    linear_with<T, VectorUnitGemm<T, 2>>(job);
  } else if (job.tokens <= 8) {
    linear_with<T, VectorUnitGemm<T, 8>>(job);
  } else {
    linear_with<T, VectorUnitGemm<T, tile::kSize>>(job);
  }
}

// Dequantizes the matrix, for so many tokens that torch's GEMM is quicker. A block takes one panel.
template <typename T>
OPKILN_DEVICE void decode(const Fp6Decode& job) {
  const Weights& weights = job.weights;
  const Matrix<T> output = {static_cast<T*>(job.output), weights.features, weights.channels,
                            weights.features};
  const uint32_t row = thread_index() / kParts, part = thread_index() % kParts;
  const uint32_t top = block_index() / panels_across(weights) * kPanel;
  const uint32_t left = block_index() % panels_across(weights) * kPanel;
  const Codes codes = Codes::at({weights, block_index()}, Codes::offset_of(row, part));
#pragma unroll
  for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
    const uint32_t y = top + quarter * tile::kSize + row;
    if (y >= weights.channels) return;
    const float scale = scale_of(weights, y);
#pragma unroll
    for (uint32_t run = 0; run < 2; ++run) {
      const uint32_t x = left + start_of(part, run);
      const Vector<Half, 4> words[] = {codes.as_fp16(quarter, 2 * run),
                                       codes.as_fp16(quarter, 2 * run + 1)};
      const auto values = map([&](float code) { return code * kFp16Bias * scale; },
                              bit_cast<Vector<Half, 8>>(words));
      if (output.has(y, x)) store(output.at(y, x), round_to<T>(values));
    }
  }
}

#define OPKILN_FP6_KERNELS(dtype, T)                                                 \
  OPKILN_GEOMETRY(fp6_linear_##dtype, tokens_in_block, tile::kSize)                  \
  OPKILN_GEOMETRY(fp6_linear_##dtype, waves, kWaves)                                 \
  OPKILN_GEOMETRY(fp6_linear_##dtype, most_rows, (Epilogue<T, kThreads>::kMostRows)) \
  OPKILN_KERNEL(fp6_linear_##dtype, kThreads, Fp6Linear) { linear<T>(arguments); }   \
  OPKILN_KERNEL(fp6_decode_##dtype, tile::kSize* kParts, Fp6Decode) { decode<T>(arguments); }

OPKILN_FP6_KERNELS(float16, Half)
OPKILN_FP6_KERNELS(bfloat16, BFloat16)

}  // namespace opkiln::fp6
