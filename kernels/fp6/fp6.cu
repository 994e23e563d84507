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
#include "kernels/fp6/packing.h"
#include "kernels/portable/tile.h"
#include "kernels/portable/tile/subnormals.h"

namespace opkiln::fp6 {

constexpr uint32_t kThreads = 512;
constexpr uint32_t kWaves = kThreads / kWaveSize;
constexpr uint32_t kQuarters = Codes::kQuarters;
constexpr uint32_t kPanelTiles = kPanel / tile::kSize;
constexpr uint32_t kPartsInLane = kParts / tile::kLanesPerRow;

// One T for each part (see packing.h) of each of the rows that a lane holds.
template <typename T>
using InLane = Vector<Vector<T, kPartsInLane>, tile::kRows>;

// Returns `function(r, i, part)` for each of the lane's rows r and each of its parts. `i` counts
// the lane's own parts, and `part` is the index in the whole row.
template <typename Function>
OPKILN_DEVICE auto for_each_part(Function function) {
  InLane<decltype(function(0, 0, 0))> results;
#pragma unroll
  for (uint32_t at = 0; at < tile::kRows * kPartsInLane; ++at) {
    const uint32_t r = at / kPartsInLane, i = at % kPartsInLane;
    results[r][i] = function(r, i, tile::lane_in_row() * kPartsInLane + i);
  }
  return results;
}

// Regroups 16 rows of a panel as MMA fragments. Their columns are the features in a permuted order,
// which is harmless because the weights and the inputs come in the same one.
template <typename T>
OPKILN_DEVICE auto as_tiles(const InLane<Vector<Vector<T, 8>, 2>>& values) {
  const auto pieces =
      bit_cast<Vector<Vector<Vector<T, tile::kColumns>, kPanelTiles>, tile::kRows>>(values);
  Vector<Tile<T>, kPanelTiles> tiles;
#pragma unroll
  for (uint32_t t = 0; t < kPanelTiles; ++t) {
#pragma unroll
    for (uint32_t r = 0; r < tile::kRows; ++r) tiles[t][r] = pieces[r][t];
  }
  return tiles;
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
  const float scale = load(job.weights.scales + channel);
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
    const uint32_t* words =
        job.weights.codes + (uint64_t{panel_row} * across + panel) * kPanelWords;
    return for_each_part(
        [&](uint32_t r, uint32_t, uint32_t part) { return Codes::at(words, tile::row(r), part); });
  };

  Vector<Tile<float>, kQuarters> sums = {};
  InLane<Codes> next = {};
  if (wave_index() < across) next = codes_of(wave_index());
  for (uint32_t panel = wave_index(); panel < across; panel += kWaves) {
    auto values = for_each_part([&](uint32_t r, uint32_t, uint32_t part) {
      Vector<Vector<T, 8>, 2> runs = {};
#pragma unroll
      for (uint32_t run = 0; run < 2; ++run) {
        const uint32_t y = first_token + tile::row(r), x = panel * kPanel + start_of(part, run);
        if (input.has(y, x)) runs[run] = load<8>(input.at(y, x));
      }
      return runs;
    });
    const InLane<Codes> codes = next;
    if (panel + kWaves < across) next = codes_of(panel + kWaves);

    // Every FP6 weight is a normal fp16, so only the inputs need scaling. A token is a row of the
    // inputs and a column of the sums.
    Vector<float, tile::kColumns> factors;
    if constexpr (tile::kNeedsScaling<T>) factors = tile::of_columns(tile::lift_rows(values));

    Vector<tile::Right<T>, kPanelTiles> inputs;
#pragma unroll
    for (uint32_t t = 0; t < kPanelTiles; ++t) inputs[t] = tile::right(as_tiles<T>(values)[t]);
#pragma unroll
    for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
      const auto weights = as_tiles<T>(for_each_part([&](uint32_t r, uint32_t i, uint32_t) {
        return codes[r][i].template decoded<T>(quarter);
      }));
      Tile<float> scaled = {}, &terms = tile::kNeedsScaling<T> ? scaled : sums[quarter];
#pragma unroll
      for (uint32_t t = 0; t < kPanelTiles; ++t)
        tile::multiply_add(terms, tile::left(weights[t]), inputs[t]);
      if constexpr (tile::kNeedsScaling<T>) {
        tile::for_each([&](uint32_t r, uint32_t c) {
          sums[quarter][r][c] = fma(scaled[r][c], factors[c], sums[quarter][r][c]);
        });
      }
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
  const Codes codes = Codes::at(weights.codes + uint64_t{block_index()} * kPanelWords, row, part);
#pragma unroll
  for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
    const uint32_t y = top + quarter * tile::kSize + row;
    if (y >= weights.channels) return;
    const float scale = load(weights.scales + y);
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
