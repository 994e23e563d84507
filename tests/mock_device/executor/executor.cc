// The mock device's executor. It runs a kernel that was compiled for the host, more strictly than a
// GPU would.
//
// Blocks run one at a time, and so do the warps (waves) of a block, each until it must wait for
// another. Their order is shuffled, so code that counts on an order that it has not enforced reads
// poison.
#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <format>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/portable/async/mock_interface.h"
#include "kernels/portable/vendor/mock_interface.h"
#include "tests/mock_device/executor/block.h"
#include "tests/mock_device/executor/fiber.h"
#include "tests/mock_device/executor/holds.h"
#include "tests/mock_device/executor/wave.h"

namespace opkiln::mock {

uint32_t current_thread;
uint32_t current_block;

namespace {

// Why a lane last stopped.
enum class State { kAtShuffle, kAtBarrier, kDone };

// An asynchronous copy that has not arrived.
struct Copy {
  void* to;
  std::array<char, 16> bytes;
  uint32_t commits;  // Those of its lane since it started. The first of them closed its group.
};

struct Lane {
  State state = State::kDone;
  Context context = nullptr;  // Null until the lane first stops.
  uint32_t line = 0;          // The source line of the barrier or shuffle at which it waits.
  WaveInstruction instruction = nullptr;  // The warp-wide instruction at which it waits.
  void* registers = nullptr;
  std::vector<Copy> copies;
};

struct Shuffle {
  uint32_t source, sent, received;
};

void exchange(std::span<void* const> lanes) {
  for (void* lane : lanes) {
    Shuffle& shuffle = *static_cast<Shuffle*>(lane);
    if (shuffle.source >= lanes.size()) fail("a shuffle reads a lane that the block does not have");
    shuffle.received = static_cast<Shuffle*>(lanes[shuffle.source])->sent;
  }
}

class Launch {
 public:
  Launch(const Kernel& kernel, const void* arguments, uint32_t threads, uint64_t seed)
      : kernel_(kernel), lanes_(threads), random_(seed) {
    std::memcpy(arguments_, arguments, kernel.argument_bytes);
    while (fibers_.size() < threads) fibers_.emplace_back(fibers_.size());
  }

  static inline Launch* running = nullptr;

  void run(uint32_t blocks) {
    running = this;
    std::vector<uint32_t> waves = shuffled((lanes_.size() - 1) / kernel_.wave_size + 1);
    for (const uint32_t block : shuffled(blocks)) {
      current_block = block;
      begin_block();
      for (Lane& lane : lanes_) lane.context = nullptr;
      do {
        std::ranges::shuffle(waves, random_);
        for (const uint32_t wave : waves) run_wave(wave);
        while (const auto wave = release_a_wave(random_)) run_wave(*wave);
      } while (have_met(lanes_, State::kAtBarrier, "barrier"));
      for (const auto& state : block_states) state->check_at_end();
    }
  }

  Lane& current_lane() { return lanes_[current_thread]; }

  // Lanes hand over to each other directly. They all stop in the same calls, so the processor then
  // predicts every return.
  void stop(State state, uint32_t line = 0) {
    Lane& lane = current_lane();
    lane.state = state;
    lane.line = line;
    switch_context(&lane.context, ++current_thread < end_of_wave_ ? current_context() : scheduler_);
  }

  bool is_in_arguments(const void* pointer) const {
    return uintptr_t(pointer) - uintptr_t(arguments_) < kernel_.argument_bytes;
  }

  // No exception can leave a fiber, so a lane has the scheduler throw, and is never resumed.
  [[noreturn]] void fail(const std::string& problem) {
    problem_ = problem;
    if (is_in_lane_) switch_context(&current_lane().context, scheduler_);
    throw std::runtime_error(std::format("in block {}, {}", current_block, problem));
  }

 private:
  std::vector<uint32_t> shuffled(uint32_t count) {
    std::vector<uint32_t> order(count);
    std::iota(order.begin(), order.end(), 0u);
    std::ranges::shuffle(order, random_);
    return order;
  }

  void run_wave(uint32_t wave) {
    const uint32_t first = wave * kernel_.wave_size;
    const uint32_t size = std::min<uint32_t>(kernel_.wave_size, lanes_.size() - first);
    const std::span<Lane> lanes(&lanes_[first], size);
    end_of_wave_ = first + size;
    while (true) {
      current_thread = first;
      is_in_lane_ = true;
      switch_context(&scheduler_, current_context());
      is_in_lane_ = false;
      if (!problem_.empty()) fail(problem_);
      for (const Lane& lane : lanes) check(lane);
      if (!have_met(lanes, State::kAtShuffle, "shuffle")) return;
      void* registers[64];
      for (uint32_t lane = 0; lane < size; ++lane) {
        if (lanes[lane].instruction != lanes[0].instruction) fail("a wave's lanes have diverged");
        registers[lane] = lanes[lane].registers;
      }
      lanes[0].instruction({registers, size});
      if (is_held(wave)) return;
    }
  }

  Context current_context() {
    const Context context = current_lane().context;
    return context ? context : fibers_[current_thread].start([] { running->run_new_lanes(); });
  }

  // Most lanes never wait, and so leave their fiber to the next one.
  void run_new_lanes() {
    while (true) {
      kernel_.run_lane(arguments_);
      const uint32_t next = current_thread + 1;
      if (next == end_of_wave_ || lanes_[next].context != nullptr) stop(State::kDone);
      lanes_[current_thread++].state = State::kDone;
    }
  }

  void check(const Lane& lane) {
    if (lane.state == State::kDone && !lane.copies.empty()) {
      fail(std::format("thread {} ended with copies under way", &lane - lanes_.data()));
    }
  }

  // Returns whether the lanes are waiting at such a meeting point. It must be all or none.
  bool have_met(std::span<const Lane> lanes, State waiting, const char* what) {
    const auto first = std::ranges::find(lanes, waiting, &Lane::state);
    if (first == lanes.end()) return false;
    const size_t present = std::ranges::count_if(
        lanes, [&](const Lane& lane) { return lane.state == waiting && lane.line == first->line; });
    if (present != lanes.size()) {
      fail(std::format("only {} of {} lanes reached the {} on line {}", present, lanes.size(), what,
                       first->line));
    }
    return true;
  }

  const Kernel& kernel_;
  alignas(64) char arguments_[4096];  // A tensor map needs that alignment.
  std::vector<Lane> lanes_;
  std::mt19937_64 random_;
  Context scheduler_ = nullptr;
  uint32_t end_of_wave_ = 0;
  bool is_in_lane_ = false;
  std::string problem_;
  // They are reused, as mapping them takes longer than most launches.
  static inline std::deque<Fiber> fibers_;
};

}  // namespace

void fail(const std::string& problem) { Launch::running->fail(problem); }

bool is_in_arguments(const void* pointer) { return Launch::running->is_in_arguments(pointer); }

void run_with_wave(WaveInstruction instruction, void* registers, uint32_t line) {
  Lane& lane = Launch::running->current_lane();
  lane.instruction = instruction;
  lane.registers = registers;
  Launch::running->stop(State::kAtShuffle, line);
}

void block_barrier(uint32_t line) { Launch::running->stop(State::kAtBarrier, line); }

uint32_t shuffle(uint32_t value, uint32_t source_lane, uint32_t line) {
  Shuffle registers = {source_lane, value, 0};
  run_with_wave(exchange, &registers, line);
  return registers.received;
}

uint64_t ballot(bool vote) {
  uint64_t word = vote;
  const auto gather = [](std::span<void* const> lanes) {
    uint64_t votes = 0;
    for (size_t i = 0; i < lanes.size(); ++i) votes |= *static_cast<uint64_t*>(lanes[i]) << i;
    for (void* lane : lanes) *static_cast<uint64_t*>(lane) = votes;
  };
  run_with_wave(gather, &word);
  return word;
}

void defer_store(void* to, const void* bytes) {
  Copy& copy = Launch::running->current_lane().copies.emplace_back(Copy{to, {}, 0});
  std::memcpy(copy.bytes.data(), bytes, copy.bytes.size());
}

void commit_copies() {
  for (Copy& copy : Launch::running->current_lane().copies) ++copy.commits;
}

void finish_groups_but(uint32_t latest) {
  auto& copies = Launch::running->current_lane().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->commits > latest; ++copy) {
    std::memcpy(copy->to, copy->bytes.data(), copy->bytes.size());
  }
  copies.erase(copies.begin(), copy);
}

void finish_copies() {
  commit_copies();
  finish_groups_but(0);
}

// -fsanitize=alignment calls this on a misaligned access.
extern "C" void __ubsan_handle_type_mismatch_minimal() {
  fail(std::format("thread {} made a misaligned access", current_thread));
}

extern "C" __attribute__((visibility("default"))) const char* opkiln_mock_architectures(
    const Kernel* kernel) {
  return kernel->architectures;
}

// Runs a launch, and returns null or what went wrong. Only one call may run at a time.
extern "C" __attribute__((visibility("default"))) const char* opkiln_mock_run(
    const Kernel* kernel, const void* arguments, uint32_t blocks, uint32_t threads, uint64_t seed) {
  static std::string problem;
  try {
    Launch(*kernel, arguments, threads, seed).run(blocks);
    return nullptr;
  } catch (const std::exception& error) {
    problem = error.what();
    return problem.c_str();
  }
}

}  // namespace opkiln::mock
