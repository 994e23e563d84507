// How a block stages its rows of the input and its columns of the weights in shared memory (LDS).
#pragma once

#include "kernels/grouped_gemm/place.h"
#include "kernels/portable/tile/staged.h"

namespace opkiln::grouped {

// A matrix in global memory, as tile::Staged reads one.
template <typename T>
struct Source {
  const char* address;
  uint32_t stride;  // In bytes. A row's address then takes one multiply-add.
  uint32_t rows, columns;

  OPKILN_DEVICE bool has_column(uint32_t x) const { return x < columns; }
  OPKILN_DEVICE const T* nearest(uint32_t y, uint32_t x) const {
    const char* const column = address + uint64_t{smaller(x, columns - tile::kChunk)} * sizeof(T);
    return reinterpret_cast<const T*>(column + uint64_t{smaller(y, rows - 1)} * stride);
  }
};

// For MFMA, Staged shuffles each 32 rows as it transposes them, to suit a left operand that comes
// from an earlier GEMM. Ours comes from memory, so the rows are loaded in the order that undoes it.
template <typename T, bool kIsShuffled>
struct WeightSource : Source<T> {
  OPKILN_DEVICE const T* nearest(uint32_t y, uint32_t x) const {
    return Source<T>::nearest(kIsShuffled ? (y & ~28u) | (y & 12) << 1 | (y & 16) >> 2 : y, x);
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

  OPKILN_DEVICE Stream(const GroupedGemm& job, const Place& place)
      : input_{static_cast<const char*>(job.input) + uint64_t{place.top} * job.input_stride,
               job.input_stride, place.height, job.depth},
        weights_{{static_cast<const char*>(job.weights) + place.group * job.group_stride,
                  job.weight_stride, job.depth, job.columns}},
        left_(place.left) {}

  OPKILN_DEVICE auto fetch_input(Stage<V>& stage, uint32_t k) const {
    return stage.input.template fetch</*kPads=*/true>(input_, 0, k);
  }
  OPKILN_DEVICE auto fetch_weights(Stage<V>& stage, uint32_t k) const {
    return stage.weights.fetch(weights_, k, left_);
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
  Source<T> input_;
  WeightSource<T, tile::kSlice<V::kK> == 2> weights_;
  uint32_t left_;
};

}  // namespace opkiln::grouped
