// The producer: one warp that finds its block's places, and starts the copies of their operands.
//
// It runs ahead of the consumers as far as the rings allow, also from one place into the next. So
// they never wait for an address to be worked out, and seldom for memory.
//
// It must be the block's first warp. Then the shared code takes its lanes for the first of a step's
// columns, and hands it a layout's tiles for the whole panel.
#pragma once

#include "kernels/attention/backward/squares.h"
#include "kernels/attention/walk.h"
#include "kernels/attention/warpgroups/arguments.h"
#include "kernels/attention/warpgroups/feed.h"

namespace opkiln::attention::warpgroups {

// Returns where a head's rows of a sequence begin in a map.
OPKILN_DEVICE Corner corner_of(const Attention& job, const Place& place, uint32_t head, Span rows) {
  if (!job.query_offsets) return {0, 0, head, place.sequence, place.batch};
  return {0, kMappedRows - rows.count, head, rows.first + rows.count, kMappedRows};
}

// Loads the numbers that belong to a step's columns, which a copy could not convert.
template <typename V>
class NoteWriter {
  static constexpr uint32_t kInLane = V::kStep / kWaveSize;

 public:
  OPKILN_DEVICE NoteWriter(const Attention& job, const Place& place)
      : bias_(job, place), softmax_(job, place), queries_(place.queries.count) {}

  // A pass by queries may also ask for the sequence that is so many after its own.
  OPKILN_DEVICE void fetch(Step step, uint32_t sequence = 0) {
#pragma unroll
    for (uint32_t i = 0; i < kInLane; ++i) {
      const uint32_t first = step.left + i * kWaveSize;
      if constexpr (V::kIsByKey) {
        softmaxes_[i] = softmax_[StagedFloats<V>::own_index(first, queries_)];
      } else {
        bits_[i] = bias_.fetch(first, sequence);
      }
    }
  }

  OPKILN_DEVICE void land(typename Feed<V>::Note& note, Step step) const {
    if (lane_index() == 0) note.step = step;
#pragma unroll
    for (uint32_t i = 0; i < kInLane; ++i) {
      if constexpr (V::kIsByKey) {
        note.softmax.land(softmaxes_[i], i * kWaveSize);
      } else {
        bias_.land(note.key_bias, bits_[i], i * kWaveSize);
      }
    }
  }

 private:
  const KeyBias<V> bias_;
  const SoftmaxRows softmax_;
  const uint32_t queries_;
  Vector<Softmax, kInLane> softmaxes_;
  Vector<uint32_t, kInLane> bits_;
};

template <typename V>
class Producer {
  using F = Feed<V>;

 public:
  OPKILN_DEVICE Producer(const Arguments& arguments, F& feed)
      : arguments_(arguments), job_(arguments.job), feed_(feed) {}

  OPKILN_DEVICE void run() {
#pragma unroll 1
    for (uint32_t index = block_index(); index < arguments_.places; index = take_next()) {
      if constexpr (V::kIsByPair) {
        feed_square(find_square<V>(job_, index));
      } else {
        feed_panel(find_place<V>(job_, index));
      }
    }
    post({{}, Task::kNone});
  }

 private:
  OPKILN_DEVICE void feed_panel(const Place& place) {
    if (!has_rows<V>(job_, place)) return;
    const Steps<V> steps(job_, place, band_of<V>(job_, place));
    const Task& task = post({place, steps.count});
    if (steps.count == 0) return;
    copy_panel(place);
#pragma unroll 1
    for (uint32_t member = 0; member < (V::kIsByKey ? job_.group : 1); ++member) {
      feed_steps(later_head(task.place, member), steps);
    }
  }

  OPKILN_DEVICE void feed_steps(const Place& place, Steps<V> steps) {
    const Corner origin = uniform(V::kIsByKey ? queries_of(place) : keys_of(place));
    NoteWriter<V> note(job_, place);
    Step step = steps.next();
    note.fetch(step);
#pragma unroll 1
    for (uint32_t i = 0; i < steps.count; ++i) {
      const Step next = steps.next();
      copy_step(origin, step, note, [&] { note.fetch(next); });
      step = next;
    }
  }

  // A square has one step for each sequence, and each of those has a panel of its own.
  OPKILN_DEVICE void feed_square(const SquarePlace& square) {
    const uint32_t count = count_sequences(job_, square.place), chunks = job_.pair_sums.chunks;
    const Step step = {square.left, ~0u};
    const bool is_seen = is_in_band<V>(job_, square.place, square.left);
    const Task& task = post({square.place, is_seen ? count : 0, square.left});
#pragma unroll 1
    for (uint32_t head = 0; is_seen && head < count_heads(job_); ++head) {
      Place place = later_head(task.place, head);
      place.key_head = uniform(place.head / job_.group);
      NoteWriter<V> note(job_, place);
      note.fetch(step);
#pragma unroll 1
      for (uint32_t i = 1; i <= count; ++i, place.sequence += chunks) {
        copy_panel(place);
        copy_step(keys_of(place), step, note,
                  [&] { note.fetch(step, smaller(i, count - 1) * chunks); });
      }
    }
  }

  // A block asks for its next place only now, so that the last ones go to whichever is free first.
  OPKILN_DEVICE uint32_t take_next() const {
    if (!arguments_.counter) return arguments_.places;
    const uint32_t taken = lane_index() == 0 ? vendor::count_up(arguments_.counter) : 0;
    return arguments_.blocks + uniform(shuffle_xor(taken, lane_index()));  // That is lane 0's.
  }

  OPKILN_DEVICE const Task& post(const Task& task) {
    auto& full = feed_.task_ring.claim(task_);
    Task& slot = feed_.tasks[task_.slot];
    if (lane_index() == 0) slot = task;
    full.arrive();
    task_.advance();
    return slot;
  }

  OPKILN_DEVICE Corner queries_of(const Place& place) const {
    return corner_of(job_, place, place.head, place.queries);
  }
  OPKILN_DEVICE Corner keys_of(const Place& place) const {
    return corner_of(job_, place, place.key_head, place.keys);
  }

  OPKILN_DEVICE void copy_panel(const Place& place) {
    Corner corner = V::kIsByKey ? keys_of(place) : queries_of(place);
    corner.row += place.panel * V::kPanel;
    auto& panel = feed_.panels[panel_.slot];
    feed_.panel_ring.claim(panel_).arrive_with_copies(sizeof(panel), [&](uint64_t* barrier) {
      panel[0].start_copy(V::kIsByKey ? arguments_.key : arguments_.query, corner, barrier);
      if constexpr (F::kInPanel > 1) {
        panel[1].start_copy(V::kIsByKey ? arguments_.value : arguments_.output_grad, corner,
                            barrier);
      }
    });
    panel_.advance();
  }

  // `fetch_next` starts the next note's loads, which then have the whole of a wait to arrive in.
  template <typename FetchNext>
  OPKILN_DEVICE void copy_step(Corner corner, Step step, const NoteWriter<V>& note,
                               FetchNext fetch_next) {
    corner.row += step.left;
    const auto copy = [&](auto& full, typename F::Stage& to, const TensorMap& map) {
      full.arrive_with_copies(sizeof(to), [&](uint64_t* at) { to.start_copy(map, corner, at); });
    };
    auto& full = feed_.first_ring.claim(stage_);
    note.land(feed_.notes[stage_.slot], step);
    copy(full, feed_.firsts[stage_.slot], V::kIsByKey ? arguments_.query : arguments_.key);
    fetch_next();
    copy(feed_.second_ring.claim(stage_), feed_.seconds[stage_.slot],
         V::kIsByKey ? arguments_.output_grad : arguments_.value);
    stage_.advance();
  }

  const Arguments& arguments_;
  const Attention& job_;
  F& feed_;
  Cursor<F::kTasks> task_;
  Cursor<V::kPanels> panel_;
  Cursor<V::kStages> stage_;
};

// Runs a block: its producer, and `consume(consumer)` in each of its other warpgroups.
template <typename V, typename Consume>
OPKILN_DEVICE void run_block(const Arguments& arguments, Feed<V>& feed, Consume consume) {
  feed.init();
  warpgroup::specialize<V::kConsumers, V::kBlocks>([&] { Producer<V>(arguments, feed).run(); },
                                                   [&] {
                                                     Consumer<V> consumer(feed);
                                                     consume(consumer);
                                                   });
}

}  // namespace opkiln::attention::warpgroups
