// Turns dot products into scores: the scale, the soft cap, the biases, the masks, and dropout.
//
// The scores are times log2(e), ready for exp2. Each feature is a branch that the whole warp takes
// or skips, which costs far less than a kernel for each combination would.
#pragma once

#include "kernels/attention/band.h"
#include "kernels/attention/dropout.h"

namespace opkiln::attention {

// The plain passes leave their dot products unscaled, as one FMA can scale one and subtract the
// peak. That misses the rounded peak by up to half an ulp of it, so under a huge peak they scale
// first.
OPKILN_DEVICE bool is_huge(float peak) { return abs(peak) > 1024.0f; }

// Near zero the quotient would cancel, and the Taylor series is as good as fp32.
OPKILN_DEVICE float quick_tanh(float x) {
  const float square = x * x, series = fma(x * square, fma(square, 2.0f / 15, -1.0f / 3), x);
  const float quotient = fma(-2.0f, quick_reciprocal(quick_exp2(2 * kLog2E * x) + 1.0f), 1.0f);
  return square < 1.0f / 64 ? series : quotient;
}

// Returns the float, in shared memory, of the lane's column c of tile n. The compiler merges the
// reads for a tile's columns. On RDNA, one read of a word serves them all.
OPKILN_DEVICE float of_column(const float* floats, uint32_t n, uint32_t c) {
#if defined(OPKILN_SHARES_IN_HALVES)
  const float own = floats[n * tile::kSize + tile::column(lane_index() % tile::kColumns)];
  return vendor::from_lane_in_half(own, c);
#else
  const float* run = floats + n * tile::kSize + tile::column(c - c % tile::kRun);
  return load_shared<tile::kRun>(run)[c % tile::kRun];
#endif
}

// The scores of one warp's rows, in one head.
template <typename V>
class Scores {
  using T = typename V::T;
  static constexpr uint32_t kStrips = V::kStrips, kTiles = V::kTiles, kWidth = kTiles * tile::kSize;
  static constexpr uint32_t kAllTiles =
      ((1 << kTiles) - 1) * (kStrips == 1 ? 1 : 1 + (1 << kStretchTiles));
  static_assert(kStrips <= 2);

 public:
  using Pairs = Vector<Vector<tile::PackedTile, kTiles>, kStrips>;

  const Band band;

  OPKILN_DEVICE Scores(const Attention& job, const Place& place)
      : band(padded(band_of<V>(job, place))), job_(job), top_(top_of<V>(place)) {
    const uint32_t first = query_of<V>(job, top_);
    const uint32_t last = query_of<V>(job, top_ + V::kRowsInWarp - 1);
    with_any_ = uniform(band.with_any(first, last, kWidth));
    with_all_ = uniform(band.with_all(first, last, kWidth));
    if constexpr (V::kIsPlain) return;
    features_ = (job.softcap != 0.0f) * kSoftcap | !!job.key_bias.address * kKeyBias |
                !!job.slopes.address * kSlopes;
    for_each_row<V>(top_, [&](Element i, uint32_t y) {
      if (V::kIsByKey && has(kKeyBias)) {
        const uint32_t bits = load_bits(job.key_bias, place, smaller(y, place.keys.count - 1));
        row_biases_[i] = decode_bias(bits, job.key_bias.dtype, job.lowest_bias) * kLog2E;
      }
    });
    diagonal_ = V::kIsByKey ? -diagonal_of(job, place) : diagonal_of(job, place);
    if constexpr (V::kIsGeneral) {
      if (const PairBias& bias = job.pair_bias; bias.address) {
        features_ |= bias.is_float32 ? kWidePairs : kPairs;
        // A warp that has rows has them all in one stretch, to which the bias is padded.
        const uint32_t top =
            V::kRunsEmptyWarps ? smaller<uint32_t>(top_, band_of<V>(job, place).rows - 1) : top_;
        const uint64_t first = place.offset_in(bias) + top / tile::kSize * bias.tile_row_stride +
                               lane_index() * kInLane;
        pairs_ = static_cast<const char*>(bias.address) + (first << (1 + bias.is_float32));
      }
      if (job.dropout.threshold != 0) features_ |= kDropout;
    }
    features_ = uniform(features_);
    move_to(job, place);
  }

  OPKILN_DEVICE bool differs_by_sequence() const { return has(kDropout | kSlopes); }

  // Moves to another sequence, whose lengths and pair bias are the same.
  OPKILN_DEVICE void move_to(const Attention& job, const Place& place) {
    if (has(kDropout)) {
      dropout_ = DropoutMask(
          job.dropout, (place.batch * job.sequences + place.sequence) * job.heads + place.head);
    }
    if (!has(kSlopes)) return;
    for_each_row<V>(top_, [&](Element i, uint32_t y) {
      if (V::kIsCached || i.m + i.r == 0) {
        slopes_[i] = number_of(job.slopes, place_of_row<V>(job, place, y));
      }
    });
  }

  // Whether the warp attends to any of the kTiles tiles of columns that `step` begins with.
  OPKILN_DEVICE bool has_any(Step step) const {
    return with_any_.has(step.left) & (!V::kHasLayouts || (step.tiles & kAllTiles));
  }

  // Whether it attends to all of them.
  OPKILN_DEVICE bool has_all(Step step) const {
    return with_all_.has(step.left) && !has_gaps(step);
  }

  // Calls `gemm`, while any pair bias arrives.
  //
  // On AMD, a wait for a load is a wait for all earlier ones, the next stage's too. So the branch
  // that loads the bias must also wait for it, or the compiler would have every path do so.
  template <typename Gemm>
  OPKILN_DEVICE Pairs load_pairs_during(Step step, Gemm gemm) const {
    constexpr bool kIsNvidia = OPKILN_HAS_MMA || OPKILN_HAS_MMA_VOLTA;
    constexpr bool kHasOwnGemm =
        !kIsNvidia && OPKILN_HAS_MATRIX_CORES && V::kDepth <= 8 && kTiles <= 2;
    // Without its own GEMM, AMD overlaps nothing, and the bias would only hold registers.
    constexpr bool kLoadsLast = !kIsNvidia && !kHasOwnGemm;
    if constexpr (kLoadsLast) gemm();
    Pairs pairs = {};
    if (has(kPairs)) {
#pragma unroll
      for (uint32_t i = 0; i < kStrips * kTiles; ++i) {
        pairs[i / kTiles][i % kTiles] =
            tile::load_words<kInLane>(pair_tile<T>(step, i / kTiles, i % kTiles));
      }
      if constexpr (kHasOwnGemm) gemm();
      if constexpr (!kIsNvidia) pairs = opaque(pairs);
      if constexpr (kHasOwnGemm) return pairs;
    }
    if constexpr (!kLoadsLast) gemm();
    return pairs;
  }

  // Turns dot products into scores. `key_bias` is what the block has staged for these columns.
  // Under a soft cap, it calls `on_cap(element, slope)` with each score's slope.
  template <typename OnCap>
  OPKILN_DEVICE void finish(Block<V>& scores, Step step, const Pairs& pairs, const float* key_bias,
                            OnCap on_cap) const {
    float scale = this->scale();
    if (has(kSoftcap)) {
      const Attention& job = reread(job_);
      const float inner = job.scale * quick_reciprocal(job.softcap);
      for_each<kStrips, kTiles>([&](Element i) {
        const float capped = scores[i] = quick_tanh(scores[i] * inner);
        on_cap(i, job.stops_at_cap ? 1.0f : fma(-capped, capped, 1.0f));
      });
      scale = job.softcap * kLog2E;
    }
    if (V::kIsByKey && !V::kIsPlain) {
      update(scores, [&](Element i, float score) { return fma(score, scale, row_biases_[i]); });
    } else if (has(kKeyBias)) {
      update(scores, [&](Element i, float score) {
        return fma(score, scale, of_column(key_bias, i.n, i.c));
      });
    } else if (!V::kIsPlain) {
      update(scores, [&](Element, float score) { return score * scale; });
    }

    if (has(kPairs)) {
      update(scores, [&](Element i, float score) {
        return fma(tile::widen(bit_cast<Tile<T>>(pairs[i.m][i.n]))[i.r][i.c], kLog2E, score);
      });
    }
    if (const bool is_biased = has(kWidePairs | kSlopes); has_all(step) & !is_biased) return;

    add_rare_biases(scores, step);
    if (!with_all_.has(step.left)) {
      for_each_position(step, [&](Element i, int32_t y, int32_t left, int32_t offset) {
        if (!band.has(y, left, offset)) scores[i] = -kInfinity;
      });
    }
    if (has_gaps(step)) {
      update(scores, [&](Element i, float score) {
        return step.tiles >> (i.m * kStretchTiles + i.n) & 1 ? score : -kInfinity;
      });
    }
  }

  OPKILN_DEVICE float scale() const { return job_.scale * kLog2E; }

  OPKILN_DEVICE bool has_dropout() const { return has(kDropout); }
  OPKILN_DEVICE float dropout_scale() const {
    return has_dropout() ? reread(job_).dropout.scale : 1.0f;
  }

  OPKILN_DEVICE Dropped<V> draw_dropout(Step step) const { return {dropout_, top_, step.left}; }

 private:
  enum Feature : uint32_t {
    kSoftcap = 1,
    kKeyBias = 2,
    kSlopes = 4,
    kPairs = 8,
    kWidePairs = 16,
    kDropout = 32,
  };
  static constexpr uint32_t kCompiled = V::kIsPlain         ? 0
                                        : V::kIsCached      ? kSoftcap | kKeyBias | kSlopes
                                        : V::kHasOnlyBiases ? kKeyBias | kPairs
                                                            : ~0u;

  OPKILN_DEVICE bool has(uint32_t features) const {
    return features & kCompiled && opaque_uniform(features_) & features;
  }

  // Nothing sums over a panel's queries, so those past the end need no mask, which would only slow
  // the panel down.
  OPKILN_DEVICE static Band padded(Band band) {
    if (V::kRunsEmptyWarps && !V::kIsByKey) band.rows += V::kPanel;
    return band;
  }

  OPKILN_DEVICE static bool has_gaps(Step step) {
    return V::kHasLayouts && (~step.tiles & kAllTiles);
  }

  template <typename Number>
  OPKILN_DEVICE const Number* pair_tile(Step step, uint32_t m, uint32_t n) const {
    const PairBias& bias = job_.pair_bias;
    const uint32_t tile_bytes = bias.tile_stride * sizeof(Number);
    const char* first = pairs_ + m * bias.tile_row_stride * sizeof(Number) +
                        uint64_t{step.left / tile::kSize} * tile_bytes;
    return reinterpret_cast<const Number*>(first + n * tile_bytes);
  }

  // Calls `function(element, y, left, offset)` with each element's row, and its column as the
  // lane's first and a constant. Those are opaque, or the compiler would hoist a rare branch's
  // arithmetic out of the loop, and keep it in registers.
  template <typename Function>
  OPKILN_DEVICE void for_each_position(Step step, Function function) const {
    const int32_t top = opaque(top_ + tile::row(0)), left = opaque(step.left + tile::column(0));
    for_each<kStrips, kTiles>([&](Element i) {
      const int32_t y = query_of<V>(job_, top + i.m * tile::kSize + tile::row_offset(i.r));
      function(i, y, left, i.n * tile::kSize + tile::column_offset(i.c));
    });
  }

  OPKILN_DEVICE void add_rare_biases(Block<V>& scores, Step step) const {
    if (has(kWidePairs)) {
#pragma unroll
      for (uint32_t i = 0; i < kStrips * kTiles; ++i) {
        Tile<float>& tile = scores[i / kTiles][i % kTiles];
        const auto bias =
            bit_cast<Tile<float>>(load<kInLane>(pair_tile<float>(step, i / kTiles, i % kTiles)));
        for_each([&](uint32_t r, uint32_t c) { tile[r][c] = fma(bias[r][c], kLog2E, tile[r][c]); });
      }
    }
    if (has(kSlopes)) {
      for_each_position(step, [&](Element i, int32_t y, int32_t left, int32_t offset) {
        const float distance = abs(static_cast<float>(y + diagonal_ - left - offset));
        scores[i] = fma(-distance, V::kIsCached ? slopes_[i] : slopes_[{}], scores[i]);
      });
    }
  }

  const Attention& job_;
  const uint32_t top_;
  Interval with_any_, with_all_;
  uint32_t features_ = 0;
  int32_t diagonal_;
  OfRows<V> row_biases_ = {}, slopes_ = {};
  const char* pairs_ = nullptr;
  DropoutMask dropout_;
};

}  // namespace opkiln::attention
