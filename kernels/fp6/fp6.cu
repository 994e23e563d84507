// A linear layer with FP6 weights and 16-bit activations (weight-only quantization, W6A16):
//
//   output = input * transpose(codes * scales) + bias
//
// With few tokens, the layer's time is that of reading its weights, so fp6_linear is a GEMM that
// dequantizes them in registers, straight into MMA fragments. A block takes 64 channels and 16
// tokens. Its warps take turns along the features (split-K within a block), and their sums are
// added in shared memory (LDS) in a fixed order, so results are bitwise deterministic.
//
// With many tokens, fp6_decode dequantizes the whole matrix, and torch does the GEMM.
#include "kernels/fp6/arguments.h"
#include "kernels/fp6/panel.h"

namespace opkiln::fp6 {

constexpr uint32_t kThreads = 512;
constexpr uint32_t kWaves = kThreads / kWaveSize;

// Whether a panel's inputs are loaded a step ahead, as its codes always are, so that they arrive
// during the products. On NVIDIA's GPUs, a thread's 128 registers have no room for them.
constexpr bool kPrefetchesInputs = !OPKILN_HAS_MMA && !OPKILN_HAS_MMA_VOLTA;

// Loads the lane's inputs for a panel. A Run holds eight of them.
template <typename Run, typename T>
OPKILN_DEVICE auto inputs_of(const Matrix<T>& input, uint32_t first_token, uint32_t panel) {
  return for_each_part([&](uint32_t r, uint32_t, uint32_t part) {
    Vector<Run, 2> runs = {};
#pragma unroll
    for (uint32_t run = 0; run < 2; ++run) {
      const uint32_t y = first_token + tile::row(r), x = panel * kPanel + start_of(part, run);
      if (input.has(y, x)) runs[run] = bit_cast<Run>(load<8>(input.at(y, x)));
    }
    return runs;
  });
}

OPKILN_DEVICE uint32_t panels_across(const Weights& weights) {
  return (weights.features + kPanel - 1) / kPanel;
}

// The epilogue for 16 channels and 16 tokens: adds up the warps' accumulators in a fixed order, and
// applies the scale and the bias.
template <typename T>
OPKILN_DEVICE void finish(const Fp6Linear& job, const Tile<float>& sums, uint32_t top,
                          uint32_t first_token) {
  struct Partials {
    float of_wave[kWaves][tile::kSize][tile::kSize + 4];  // The padding avoids bank conflicts.
  }& partials = shared<Partials>();
  block_barrier();
  tile::for_each([&](uint32_t r, uint32_t c) {
    partials.of_wave[wave_index()][tile::column(c)][tile::row(r)] = sums[r][c];
  });
  block_barrier();

  const uint32_t y = thread_index() / tile::kSize, x = thread_index() % tile::kSize;
  const uint32_t token = first_token + y, channel = top + x;
  if (y >= tile::kSize || token >= job.tokens || channel >= job.weights.channels) return;
  const float scale = scale_of(job.weights, channel);
  const float bias = job.bias ? widen(load(static_cast<const T*>(job.bias) + channel)) : 0.0f;
  float total = 0.0f;
#pragma unroll
  for (uint32_t wave = 0; wave < kWaves; ++wave) total += partials.of_wave[wave][y][x];
  T* output = static_cast<T*>(job.output) + uint64_t{token} * job.weights.channels + channel;
  store(output, Vector<T, 1>{round_to<T>(fma(total, scale, bias))});
}

// The fused GEMM. Each warp takes whole panels along the features, so nothing in the main loop
// waits for another warp, and no sum is shared between blocks.
template <typename T>
OPKILN_DEVICE void linear(const Fp6Linear& job) {
  const uint32_t token_tiles = (job.tokens + tile::kSize - 1) / tile::kSize;
  const uint32_t first_token = block_index() % token_tiles * tile::kSize;
  const uint32_t panel_row = block_index() / token_tiles, across = panels_across(job.weights);
  const Matrix<T> input = {static_cast<T*>(job.input), job.input_stride, job.tokens,
                           job.weights.features};
  const auto codes_of = [&](uint32_t panel) {
    return for_each_part([&](uint32_t r, uint32_t, uint32_t part) {
      return Codes::at(job.weights, panel_row * across + panel, tile::row(r), part);
    });
  };

  Sums sums = {};
  InLane<Codes> next_codes = {};
  // Clang would unpack 16-bit values in the branch that loads them, and so wait for each at once.
  using Word = detail::Word<kWidestAccess>::Type;
  InLane<Vector<Word, 2>> next_inputs = {};
  const auto prefetch = [&](uint32_t panel) {
    if (panel >= across) return;
    next_codes = codes_of(panel);
    if constexpr (kPrefetchesInputs) next_inputs = inputs_of<Word>(input, first_token, panel);
  };
  prefetch(wave_index());
  for (uint32_t panel = wave_index(); panel < across; panel += kWaves) {
    const auto values = kPrefetchesInputs ? bit_cast<Values<T>>(opaque(next_inputs))
                                          : inputs_of<Vector<T, 8>>(input, first_token, panel);
    const InLane<Codes> codes = kPrefetchesInputs ? opaque(next_codes) : next_codes;
    prefetch(panel + kWaves);

    if constexpr (OPKILN_HAS_MATRIX_CORES) {
      add_with_matrix_cores<T>(sums, codes, values);
    } else {
      add_with_arithmetic<T>(sums, codes, values);
    }
  }
#pragma unroll
  for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
    finish<T>(job, sums[quarter], panel_row * kPanel + quarter * tile::kSize, first_token);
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
  const Codes codes = Codes::at(weights, block_index(), row, part);
#pragma unroll
  for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
    const uint32_t y = top + quarter * tile::kSize + row;
    if (y >= weights.channels) return;
    const float scale = scale_of(weights, y);
    const auto runs = codes.decoded<Half>(quarter);
#pragma unroll
    for (uint32_t run = 0; run < 2; ++run) {
      const uint32_t x = left + start_of(part, run);
      const auto values = map([&](float code) { return code * scale; }, runs[run]);
      if (output.has(y, x)) store(output.at(y, x), round_to<T>(values));
    }
  }
}

#define OPKILN_FP6_KERNELS(dtype, T)                                               \
  OPKILN_GEOMETRY(fp6_linear_##dtype, tokens_in_block, tile::kSize)                \
  OPKILN_KERNEL(fp6_linear_##dtype, kThreads, Fp6Linear) { linear<T>(arguments); } \
  OPKILN_KERNEL(fp6_decode_##dtype, tile::kSize* kParts, Fp6Decode) { decode<T>(arguments); }

OPKILN_FP6_KERNELS(float16, Half)
OPKILN_FP6_KERNELS(bfloat16, BFloat16)

}  // namespace opkiln::fp6
