// How a block stages its rows of the input and its columns of the weights in shared memory (LDS).
#pragma once

#include "kernels/grouped_gemm/place.h"
#include "kernels/portable/tile/staged.h"

namespace opkiln::grouped {

// These two are matrices in global memory, as tile::Staged reads them. Their strides are in bytes
// and their addresses opaque(), so that a chunk's address takes one multiply-add. nvcc would
// otherwise take the address apart, and add its terms anew for each chunk.
template <typename T>
struct InputSource {
  const char* first_row;
  uint32_t stride, rows, depth;

  OPKILN_DEVICE bool has_column(uint32_t k) const { return k < depth; }
  OPKILN_DEVICE const T* nearest(uint32_t y, uint32_t k) const {
    const char* const row = first_row + uint64_t{smaller(y, rows - 1)} * stride;
    return reinterpret_cast<const T*>(row) + smaller(k, depth - tile::kChunk);
  }
};

// For MFMA, Staged shuffles each 32 rows as it transposes them, to suit a left operand that comes
// from an earlier GEMM. Ours comes from memory, so the rows are loaded in the order that undoes it.
template <typename T, bool kIsShuffled>
struct WeightSource {
  const char* own_column;  // A thread moves the same columns in every step.
  uint32_t stride, depth;

  OPKILN_DEVICE bool has_column(uint32_t /*x*/) const { return true; }
  OPKILN_DEVICE const T* nearest(uint32_t k, uint32_t /*x*/) const {
    if (kIsShuffled) k = tile::paired_order(k);
    return reinterpret_cast<const T*>(own_column + uint64_t{smaller(k, depth - 1)} * stride);
  }
};

// Staged would scale each row of fp16 for gfx90a, and a row of the weights is one term of every
// sum, whose factor could not be undone. It leaves bf16 alone, so there the bits travel as that.
template <typename T, bool = tile::kNeedsScaling<T>>
struct Carrier {
  using Type = T;
};
template <typename T>
struct Carrier<T, true> {
  using Type = BFloat16;
};

// A warp's share of the output.
template <typename V>
using Sums = tile::Tiles<float, V::kM, V::kN>;

// One step of the depth.
template <typename V>
struct Stage {
  using T = typename Carrier<typename V::T>::Type;
  static constexpr uint32_t kTilesAcross = V::kColumns / tile::kSize;
  using Input = tile::Staged<T, V::kThreads, V::kRows, V::kK, true, 0>;
  using Weights = tile::Staged<T, V::kThreads, V::kStep, kTilesAcross, false, kTilesAcross>;

  // This warp's operands.
  OPKILN_DEVICE auto left() const { return input.along(warp_row<V>() * V::kM * tile::kSize); }
  OPKILN_DEVICE auto right() const { return weights.down(0, 0, warp_column<V>() * V::kN); }

  Input input;
  Weights weights;
};

// The stream of a pipeline (kernels/portable/pipeline.h), whose steps are named by their first k.
// Past the depth, the input is zeros. Rows and columns past the output's are never stored.
template <typename V>
class Stream {
  using T = typename Stage<V>::T;

 public:
  struct Loads {
    typename Stage<V>::Input::Loads input;
    typename Stage<V>::Weights::Loads weights;
    bool is_present;
  };

  OPKILN_DEVICE Stream(const GroupedGemm& job, const Place& place) {
    const uint64_t column =
        smaller(place.left + Stage<V>::Weights::own_column(), job.columns - tile::kChunk);
    const char* const input =
        static_cast<const char*>(job.input) + uint64_t{place.top} * job.input_stride;
    const char* const weights =
        static_cast<const char*>(job.weights) + place.group * job.group_stride;
    input_ = {opaque(input), job.input_stride, place.height, job.depth};
    weights_ = {opaque(weights + column * sizeof(T)), job.weight_stride, job.depth};
  }

  OPKILN_DEVICE auto fetch_input(Stage<V>& stage, uint32_t k) const {
    return stage.input.template fetch</*kPads=*/true>(input_, 0, k);
  }
  OPKILN_DEVICE auto fetch_weights(Stage<V>& stage, uint32_t k) const {
    return stage.weights.fetch(weights_, k);
  }
  OPKILN_DEVICE Loads fetch(Stage<V>& stage, uint32_t k) const {
    const bool is_present = input_.has_column(k + Stage<V>::Input::own_column());
    return {fetch_input(stage, k), fetch_weights(stage, k), is_present};
  }

  OPKILN_DEVICE void land(Stage<V>& stage, const Loads& loads) const {
    stage.input.land(loads.input, 0, loads.is_present);
    stage.weights.land(loads.weights);
  }

 private:
  InputSource<T> input_;
  WeightSource<T, tile::kSlice<V::kK> == 2> weights_;
};

}  // namespace opkiln::grouped
