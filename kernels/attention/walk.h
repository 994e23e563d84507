// FlashAttention's main loop, and what else all four passes share: a block's head and panel, the
// scores with their biases, and the pipeline that fills one stage of shared memory (LDS) while the
// warps compute on the other.
#pragma once

#include "kernels/attention/strip.h"

namespace opkiln::attention {

// One head of one sequence.
template <typename T>
struct Head {
  const Attention& job;
  uint32_t batch, sequence, head;

  OPKILN_DEVICE uint64_t sequence_index() const {
    return uint64_t{batch} * job.sequences + sequence;
  }
  OPKILN_DEVICE uint64_t index() const { return sequence_index() * job.heads + head; }

  OPKILN_DEVICE Matrix<T> of(const Heads& all, uint32_t rows) const {
    const uint64_t at =
        batch * all.batch_stride + sequence * all.sequence_stride + head * all.head_stride;
    return {static_cast<T*>(all.address) + at, all.row_stride, rows, job.head_size};
  }
  OPKILN_DEVICE Matrix<T> of(void* contiguous, uint32_t rows) const {
    const uint64_t at = (sequence_index() * rows * job.heads + head) * job.head_size;
    return {static_cast<T*>(contiguous) + at, uint64_t{job.heads} * job.head_size, rows,
            job.head_size};
  }
  template <typename Element>
  OPKILN_DEVICE const Element* part_of(const Arranged& all) const {
    return static_cast<const Element*>(all.address) + batch * all.batch_stride +
           head * all.head_stride;
  }

  OPKILN_DEVICE const float* mask_bias() const {
    return job.mask_bias + sequence_index() * padded(job.keys);
  }
  OPKILN_DEVICE float* peaks() const { return job.statistics + index() * 2 * padded(job.queries); }
  OPKILN_DEVICE float* normalizers() const { return peaks() + padded(job.queries); }
  OPKILN_DEVICE float* deltas() const { return job.deltas + index() * padded(job.queries); }
};

// Neighbouring blocks take the panels of one head, so the operands that they all stream stay
// cached.
template <typename T>
OPKILN_DEVICE Head<T> head_of(const Attention& job, uint32_t index) {
  const uint32_t sequence = index / job.heads;
  return {job, sequence / job.sequences, sequence % job.sequences, index % job.heads};
}

using OfRows = Vector<float, tile::kRows>;  // A value for each of the lane's rows.

OPKILN_DEVICE OfRows load_rows(const float* padded_row, uint32_t top) {
  OfRows values;
#pragma unroll
  for (uint32_t r = 0; r < tile::kRows; ++r) values[r] = load(padded_row + top + tile::row(r));
  return values;
}

OPKILN_DEVICE void store_rows(float* row, uint32_t top, const OfRows& values, uint32_t end = ~0u) {
#pragma unroll
  for (uint32_t r = 0; r < tile::kRows; ++r) {
    const uint32_t at = top + tile::row(r);
    if (tile::lane_in_row() == 0 && at < end) store(row + at, Vector<float, 1>{values[r]});
  }
}

template <typename Combine>
OPKILN_DEVICE OfRows reduce_rows(OfRows values, Combine combine) {
#pragma unroll
  for (float& value : values.elements) value = tile::reduce_row(value, combine);
  return values;
}

// One iteration of the main loop: the first of its columns of the scores, and a bit for each of its
// tiles that this warp's rows attend to.
struct Step {
  uint32_t left, tiles;

  OPKILN_DEVICE Step from(uint32_t column) const {
    return {left + column, tiles >> column / tile::kSize};
  }
};

// A block's panel of 64 rows of the scores, as one of its warps sees it.
template <typename T>
class Panel {
 public:
  OPKILN_DEVICE Panel(const Head<T>& head, uint32_t panel, uint32_t columns)
      : top(panel * kPanel + wave_index() * tile::kSize),
        job_(head.job),
        columns_(columns),
        list_(head.template part_of<uint32_t>(job_.visits) + uint64_t{panel} * list_words(columns)),
        pairs_(head.template part_of<T>(job_.pair_bias) + uint64_t{top} * padded(columns) +
               lane_index() * kInLane) {}

  const uint32_t top;  // This warp's first row.

  template <uint32_t kWidth>
  OPKILN_DEVICE uint32_t count_steps() const {
    return job_.visits.address ? load(list_) * (kPanel / kWidth) : (columns_ + kWidth - 1) / kWidth;
  }

  template <uint32_t kWidth>
  OPKILN_DEVICE Step step(uint32_t index) const {
    if (!job_.visits.address) return {index * kWidth, ~0u};
    const auto visit = bit_cast<Visit>(load(list_ + 1 + index * kWidth / kPanel));
    return Step{visit.panel * kPanel, visit.tiles_of_wave()}.from(index * kWidth % kPanel);
  }

  // Returns the scores times log2(e), ready for exp2. `mask_bias` has that factor already.
  template <uint32_t kTiles, typename Other, typename Own>
  OPKILN_DEVICE Strip<float, kTiles> scores(const Own& own, const Other& other, uint32_t offset,
                                            Step step,
                                            const Strip<float, kTiles>& mask_bias) const {
    step = step.from(offset);
    const bool has_pairs = job_.pair_bias.address;
    // The pair bias is loaded first, so that it arrives during the GEMM. It is held as words,
    // because across a branch nvcc would unpack each 16-bit value into a register of its own.
    using Words = Vector<uint32_t, kInLane / 2>;
    Vector<Words, kTiles> pairs = {};
#pragma unroll
    for (uint32_t t = 0; t < kTiles; ++t) {
      const T* from = pairs_ + step.left * tile::kSize + t * kTileElements;
      if (has_pairs) pairs[t] = bit_cast<Words>(load<kInLane>(from));
    }

    Strip<float, kTiles> scores = other.template dot<kTiles>(own, offset);
    const float scale = job_.scale * kLog2E;
    for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) {
      scores[t][r][c] = fma(scores[t][r][c], scale, mask_bias[t][r][c]);
    });
    if (has_pairs) {
#pragma unroll
      for (uint32_t t = 0; t < kTiles; ++t) {
        const Tile<float> bias = tile::widen(bit_cast<Tile<T>>(pairs[t]));
        tile::for_each([&](uint32_t r, uint32_t c) {
          scores[t][r][c] = fma(bias[r][c], kLog2E, scores[t][r][c]);
        });
      }
    }
    if (~step.tiles & ((1 << kTiles) - 1)) {
      for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) {
        if (!(step.tiles >> t & 1)) scores[t][r][c] = -kInfinity;
      });
    }
    return scores;
  }

 private:
  const Attention& job_;
  const uint32_t columns_;
  const uint32_t* const list_;
  const T* const pairs_;
};

// Calls `work(stage, plan(i))` for i below `count`, each while `fetch` fills the next stage.
template <typename Stage, typename Plan, typename Fetch, typename Work>
OPKILN_DEVICE void pipeline(uint32_t count, Plan plan, Fetch fetch, Work work) {
  if (count == 0) return;
  Vector<Stage, 2>& stages = shared<Vector<Stage, 2>>();
  // A plan may be loaded from memory, so it is asked for one iteration before its fetch.
  auto current = plan(0), next = plan(count > 1);
  fetch(stages[0], current);
#pragma unroll 1
  for (uint32_t i = 0; i < count; ++i) {
    finish_copies();
    block_barrier();  // This stage has arrived, and nobody still reads the other.
    if (i + 1 < count) fetch(stages[(i + 1) % 2], next);
    const auto later = plan(i + 2 < count ? i + 2 : i);
    work(stages[i % 2], current);
    current = next;
    next = later;
  }
}

// The main loop: calls `work(stage, step)` for each step of the panel in which this warp attends to
// something.
template <typename Stage, typename T, typename Work>
OPKILN_DEVICE void walk(const Head<T>& head, const Panel<T>& panel, Work work) {
  constexpr uint32_t kWidth = Stage::kWidth;
  pipeline<Stage>(
      panel.template count_steps<kWidth>(),
      [&](uint32_t index) { return panel.template step<kWidth>(index); },
      [&](Stage& stage, Step step) { stage.fetch(head, step.left); },
      [&](const Stage& stage, Step step) {
        if (step.tiles & ((1 << kWidth / tile::kSize) - 1)) work(stage, step);
      });
}

// A stage has a whole panel of columns, or half of one. Two stages must fit in the 48 KiB that a
// kernel may declare on NVIDIA, and where a lane has 8 columns of each tile, a whole panel of
// scores would spill registers.
constexpr uint32_t kMostSteps = 2;  // In one panel of columns.
template <uint32_t kDepth>
constexpr uint32_t kStageWidth = kDepth <= 4 && tile::kColumns < 8 ? kPanel : kPanel / kMostSteps;

template <typename T, uint32_t kDepth>
struct Keys {
  static constexpr uint32_t kWidth = kStageWidth<kDepth>;
  Staged<T, kWidth, kDepth> key, value;
  StagedFloats<kWidth> mask_bias;

  OPKILN_DEVICE void fetch(const Head<T>& head, uint32_t first) {
    key.start_copy_from(head.of(head.job.key, head.job.keys), first);
    value.start_copy_from(head.of(head.job.value, head.job.keys), first);
    if (head.job.mask_bias) {
      mask_bias.start_copy_from(head.mask_bias() + first);
    } else {
      mask_bias.mask_padding(first, head.job.keys);
    }
  }

  template <uint32_t kTiles>
  OPKILN_DEVICE Strip<float, kTiles> scores(const Panel<T>& panel, const Held<T, kDepth>& query,
                                            Step step, uint32_t offset = 0) const {
    return panel.scores(query, key, offset, step, mask_bias.template as_columns<kTiles>(offset));
  }
};

template <typename T, uint32_t kDepth>
struct Queries {
  static constexpr uint32_t kWidth = kStageWidth<kDepth>;
  Staged<T, kWidth, kDepth> query, output_grad;
  StagedFloats<kWidth> peaks, normalizers, deltas;

  OPKILN_DEVICE void fetch(const Head<T>& head, uint32_t first) {
    query.start_copy_from(head.of(head.job.query, head.job.queries), first);
    output_grad.start_copy_from(head.of(head.job.output_grad, head.job.queries), first);
    peaks.start_copy_from(head.peaks() + first);
    normalizers.start_copy_from(head.normalizers() + first);
    deltas.start_copy_from(head.deltas() + first);
  }
};

}  // namespace opkiln::attention
