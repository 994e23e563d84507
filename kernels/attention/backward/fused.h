// The backward pass in one main loop, for NVIDIA's GPUs from Ampere on. It is `key_grads`, whose
// warps also hand each other the scores' gradient through shared memory, multiply it by the keys,
// and add that to the queries' gradient with atomics. The order of those sums varies from run to
// run.
//
// The sums are fp32, in fragment order, so that a warp's atomics cover whole cache lines. A kernel
// before the loop zeroes them, and one after it rounds them.
#pragma once

#include "kernels/attention/backward/warp_pairs.h"

namespace opkiln::attention {

// The blocks of those two kernels.
template <typename V>
struct QueryPanels : V {
  static constexpr bool kIsByKey = false;
  static constexpr uint32_t kWarps = kStretchTiles, kStrips = 1, kThreads = kWarps * kWaveSize;
  static constexpr uint32_t kRowsInWarp = tile::kSize, kPanel = kStretch;
};

// The sums of one head of one sequence.
template <typename V>
class QuerySums {
 public:
  OPKILN_DEVICE QuerySums(const Attention& job, const Place& place) {
    const Segments queries = {job.query_offsets, job.sequences, job.queries};
    const uint64_t panel = place.head_index(job) * job.query_panels +
                           (job.query_offsets ? queries.first_panel(place.segment, kStretch) : 0);
    first_ = job.query_sums + panel * kStretch * kSize + lane_index() * tile::kColumns;
  }

  // Calls `function(address, a, b, c, d)` with the lane's four sums of each MMA. The first of the
  // tiles has the queries from `top` on, and is tile `left` of their columns.
  template <uint32_t kM, uint32_t kN, typename Function>
  OPKILN_DEVICE void visit(Tiles<float, kM, kN>& tiles, uint32_t top, uint32_t left,
                           Function function) const {
    float* const corner = first_ + uint64_t{top} * kSize + left * kInTile;
    for_each<kM, kN>([&](Element i) {
      Tile<float>& each = tiles[i.m][i.n];
      float* const address = corner + (i.m * V::kDepth + i.n) * kInTile + i.c * kInTile / 4;
      if (i.r == 0 && i.c % 2 == 0) {
        function(address, each[0][i.c], each[0][i.c + 1], each[1][i.c], each[1][i.c + 1]);
      }
    });
  }

 private:
  static constexpr uint32_t kSize = V::kDepth * tile::kSize, kInTile = tile::kSize * tile::kSize;
  float* first_;
};

template <typename V>
OPKILN_DEVICE void start_query_sums(const Attention& job) {
  const Place place = find_place<V>(job);
  if (!has_rows<V>(job, place)) return;
  store_deltas<V>(job, place);
  Sums<V> zeros = {};
  QuerySums<V>(job, place).visit(zeros, top_of<V>(place), 0, [](float* to, auto... four) {
    store(to, Vector<float, 4>{four...});
  });
}

template <typename V>
OPKILN_DEVICE void round_query_sums(const Attention& job) {
  const Place place = find_place<V>(job);
  if (!has_rows<V>(job, place)) return;
  Sums<V> grad;
  QuerySums<V>(job, place)
      .visit(grad, top_of<V>(place), 0,
             [](const float* from, float& a, float& b, float& c, float& d) {
               const auto four = load<4>(from);
               a = four[0], b = four[1], c = four[2], d = four[3];
             });
  store_sums<V>(query_rows<V>(job, job.query_grad, place), place, grad, job.scale);
}

template <typename V>
struct FusedGrads {
  using T = typename V::T;
  using Stage = typename QueryStream<V>::Stage;

  Stages<Stage> stages;
  Optional<true, StagedPanel<V>> keys;  // The queries' gradient needs them all.
  // A step multiplies the gradient that the step before it left, so one barrier serves both that
  // and the pipeline.
  Vector<SharedScores<V>, 2> score_grads;
  Optional<(V::kInShared > 1), StagedPanel<V>> values;
  Parked<Place> parked;

  OPKILN_DEVICE void run(const Attention& job) {
    Place place = find_place<V>(job);
    if (!has_rows<V>(job, place)) return;
    parked.park(place);
    auto rows = hold_rows(job, place);
    const Scores<V> scores(job, place);
    // Two warps that share a scheduler take their GEMMs in different orders, so that one has work
    // for the tensor core while the other computes exponentials.
    const bool is_early = V::kWarps <= 4 || uniform_wave_index() < 4;
#pragma unroll 1
    for (uint32_t member = 0; member < job.group; ++member) {
      place.head += member;
      const QueryStream<V> stream(job, place);
      const QuerySums<V> sums(job, place);
      Steps<V> steps(job, place, scores.band);
      uint32_t done = 0, last_top = 0;
      pipeline(
          stages, steps.count, stream, [&] { return steps.next(); },
          [&](const Stage& stage, Step step) {
            if (done > 0 && is_early) add_to_queries(sums, last_top, score_grads[(done - 1) % 2]);
#pragma unroll 1
            for (uint32_t first = 0; first < V::kStep; first += V::kTiles * tile::kSize) {
              SharedScores<V>& shared = score_grads[done % 2];
              if constexpr (V::kIsPaired) {
                rows.add(scores, stage, step.from(first), first, shared);
              } else {
                shared.store(first, rows.add(scores, stage, step.from(first), first, 0));
              }
            }
            if (done > 0 && !is_early) add_to_queries(sums, last_top, score_grads[(done - 1) % 2]);
            ++done;
            last_top = step.left;
          });
      if (done > 0) add_to_queries(sums, last_top, score_grads[(done - 1) % 2]);
      place = parked.get();
    }
    rows.store(job, place);
  }

  OPKILN_DEVICE auto hold_rows(const Attention& job, const Place& place) {
    const auto key = hold<V>(keys, key_rows<V>(job.key, place), place);
    const auto value = hold<V>(values, key_rows<V>(job.value, place), place);
    if constexpr (V::kIsPaired) {
      return PairedRows<V>(key, value);
    } else {
      return key_rows_of<V>(key, value);
    }
  }

  // Each warp takes two tiles of the step's queries, and a share of their columns.
  OPKILN_DEVICE void add_to_queries(const QuerySums<V>& sums, uint32_t top,
                                    const SharedScores<V>& grads) const {
    constexpr uint32_t kM = 2, kWarpsDown = V::kStep / tile::kSize / kM,
                       kN = V::kDepth * kWarpsDown / V::kWarps;
    const uint32_t warp = uniform_wave_index(), y = warp % kWarpsDown * kM * tile::kSize,
                   d = warp / kWarpsDown * kN;
    Tiles<float, kM, kN> terms = {};
    tile::gemm<T, V::kPanel / tile::kSize>(
        terms, tile::TransposedInShared<T, decltype(grads.matrix)>{grads.matrix, {0, y}},
        keys.down(0, d * tile::kSize));
    sums.visit(terms, top + y, d,
               [](float* to, auto... four) { vendor::add_atomically(to, {four...}); });
  }
};

}  // namespace opkiln::attention
