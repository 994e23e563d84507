// Exercises each wrapper of kernels/portable/warpgroup. A producer streams the two factors of a
// product through a ring, and two consumers multiply 64 rows each.
#include "kernels/portable/tile.h"

#if OPKILN_HAS_WGMMA
#include "kernels/portable/warpgroup/barrier.h"
#include "kernels/portable/warpgroup/gemm.h"

namespace opkiln {

// tests/mock_device/warpgroups_test.py lists these in the same order.
enum Mistake : uint32_t {
  kNone,
  kSkipsAwait,
  kForgetsLap,
  kAnnouncesTooLittle,
  kCopiesTooOften,
  kReleasesEarly,
  kNeverReleases,
  kReadsSumsEarly,
  kChangesSums,
  kChangesRegisters,
  kSkipsLastFinish,
  kSkipsBegin,
  kSkipsPublish,
};

// warpgroup_probe.py has the same fields.
struct Probe {
  float* result;  // [128, N]
  void* left;     // [128, steps * K], for the forms that load it without a bulk copy.
  uint32_t steps, third, fourth, fifth;
  Mistake mistake;
  struct {
    TensorMap left, right;
  } maps;

  // On a real GPU a mistake could hang, so only the mock has them.
  OPKILN_DEVICE bool makes([[maybe_unused]] Mistake which) const {
#if defined(OPKILN_MOCK_DEVICE)
    return mistake == which;
#else
    return false;
#endif
  }
};

enum Form { kAlong, kDown, kInRegisters, kStored };

constexpr uint32_t kConsumers = 2, kHeight = kConsumers * warpgroup::kRows;
constexpr uint32_t kThreads = (1 + kConsumers) * warpgroup::kThreads;
constexpr uint32_t kOccupancy = kThreads / warpgroup::kThreads;

// It has kLines rows of A or columns of B, and kK terms of each.
template <Form kForm, uint32_t kLines, uint32_t kK>
struct Factor : warpgroup::Operand<kForm == kDown ? kK : kLines, kForm == kDown ? kLines : kK> {
  OPKILN_DEVICE auto view(uint32_t first) const {
    if constexpr (kForm == kDown) {
      return this->down(first);
    } else {
      return this->along(first);
    }
  }

  OPKILN_DEVICE void fetch(const Probe& probe, const TensorMap& map, uint32_t step,
                           uint64_t* barrier) {
    const uint32_t column = kForm == kDown ? 0 : step * kK, row = kForm == kDown ? step * kK : 0;
    this->start_copy(map, {column, row, probe.third, probe.fourth, probe.fifth}, barrier);
  }
};

template <typename T, Form kLeft, Form kRight, uint32_t kN, uint32_t kK>
class Product {
 public:
  OPKILN_DEVICE void run(const Probe& probe) {
    if (thread_index() == 0) {
      ring_.init(kConsumers * warpgroup::kWarps);
      for (auto& each : stored_) each.init(warpgroup::kWarps);
      vendor::publish_stores();
    }
    block_barrier();
    warpgroup::specialize<kConsumers, 1>([&] { produce(probe); }, [&] { consume(probe); });
  }

 private:
  static constexpr uint32_t kSlots = 2, kWide = kN / tile::kSize, kDeep = kK / tile::kSize;
  static constexpr bool kCopiesLeft = kLeft == kAlong || kLeft == kDown;
  using Cursor = warpgroup::Cursor<kSlots>;
  using Sums = warpgroup::Strip<kWide>;

  OPKILN_DEVICE void produce(const Probe& probe) {
    uint32_t bytes = sizeof(right_[0]) + (kCopiesLeft ? sizeof(left_[0]) : 0);
    if (probe.makes(kAnnouncesTooLittle)) bytes -= 16;
    Cursor at;
    for (uint32_t step = 0; step < probe.steps + probe.makes(kCopiesTooOften); ++step) {
      ring_.claim(at).arrive_with_copies(bytes, [&](uint64_t* barrier) {
        if (kCopiesLeft) left_[at.slot].fetch(probe, probe.maps.left, step, barrier);
        right_[at.slot].fetch(probe, probe.maps.right, step, barrier);
      });
      at.advance();
      if (probe.makes(kForgetsLap)) at.lap = 0;
    }
  }

  OPKILN_DEVICE auto left_of(const Probe& probe, uint32_t step, uint32_t slot) {
    const uint32_t top = (uniform_wave_index() - warpgroup::kWarps) * tile::kSize;
    if constexpr (!kCopiesLeft) {
      const Matrix<T> matrix = {static_cast<T*>(probe.left), probe.steps * kK, kHeight,
                                probe.steps * kK};
      tile::InRegisters<T, 1, kDeep> strip;
#pragma unroll
      for (uint32_t k = 0; k < kDeep; ++k) {
        strip.tiles[0][k] =
            bit_cast<tile::PackedTile>(tile::load(matrix, top, step * kK + k * tile::kSize));
      }
      if constexpr (kLeft == kInRegisters) {
        return strip;
      } else {
        left_[slot].store(top, strip);
        if (probe.makes(kSkipsPublish)) {
          vendor::store_matrices(reinterpret_cast<char*>(&left_[slot]) + 128 * top,
                                 &strip.tiles[0][0][0]);
        }
        stored_[warpgroup::consumer_index()].arrive();
        stored_[warpgroup::consumer_index()].wait(step);
      }
    }
    if constexpr (kLeft != kInRegisters) {
      return left_[slot].view(warpgroup::consumer_index() * warpgroup::kRows);
    }
  }

  // Each step's product is added three times: once by the lanes, while two chained GEMMs add it to
  // other sums.
  OPKILN_DEVICE void consume(const Probe& probe) {
    Sums by_lanes = {}, chained = {}, fresh;
    Cursor at;
    for (uint32_t step = 0; step < probe.steps; ++step, at.advance()) {
      if (!probe.makes(kSkipsAwait)) ring_.await(at);
      auto a = left_of(probe, step, at.slot);
      const auto b = right_[at.slot].view(0);

      if (probe.makes(kSkipsBegin)) warpgroup::detail::start_tile<T, false>(fresh, a, b, 0);
      warpgroup::start_gemm<T, kDeep>(fresh, a, b);
      warpgroup::start_adding<T, kDeep>(chained, a, b);
      warpgroup::start_adding<T, kDeep>(chained, a, b);

      if (!probe.makes(kReadsSumsEarly)) warpgroup::finish_gemms_but<2>(fresh);
      tile::for_each<1, kWide>([&](tile::Element i) { by_lanes[i] += fresh[i]; });

      warpgroup::finish_gemms_but<1>();
      if (probe.makes(kReleasesEarly)) ring_.release(at);
      if (probe.makes(kChangesSums)) chained[tile::Element{}] *= 2.0f;
      if constexpr (kLeft == kInRegisters) {
        if (probe.makes(kChangesRegisters)) a.tiles[0][0][0] ^= 1;
      }
      if (probe.makes(kSkipsLastFinish) && step + 1 == probe.steps) return;
      warpgroup::finish_gemms_but<0>(chained);
      if (!probe.makes(kReleasesEarly) && !probe.makes(kNeverReleases)) ring_.release(at);
    }

    tile::for_each<1, kWide>([&](tile::Element i) { by_lanes[i] += chained[i]; });
    const uint32_t top = (wave_index() - warpgroup::kWarps) * tile::kSize;
#pragma unroll
    for (uint32_t n = 0; n < kWide; ++n) {
      tile::store(Matrix<float>{probe.result, kN, kHeight, kN}, top, n * tile::kSize,
                  by_lanes[0][n]);
    }
  }

  Factor<kLeft, kHeight, kK> left_[kSlots];
  Factor<kRight, kN, kK> right_[kSlots];
  warpgroup::Ring<kSlots> ring_;
  warpgroup::Barrier<> stored_[kConsumers];
};

#define PROBE(name, ...)                                                  \
  using name##_memory = Product<__VA_ARGS__>;                             \
  OPKILN_TUNED_KERNEL(name, kThreads, kOccupancy, name##_memory, Probe) { \
    vendor::aligned_dynamic_shared<name##_memory>().run(arguments);       \
  }

// A factor that is 32 wide in shared memory has the swizzle of 64 bytes, and one of 128 two boxes.
PROBE(float16_along_along_32_32, Half, kAlong, kAlong, 32, 32)
PROBE(bfloat16_along_along_128_128, BFloat16, kAlong, kAlong, 128, 128)
PROBE(float16_along_down_64_64, Half, kAlong, kDown, 64, 64)
PROBE(bfloat16_down_along_64_32, BFloat16, kDown, kAlong, 64, 32)
PROBE(bfloat16_down_down_32_64, BFloat16, kDown, kDown, 32, 64)
PROBE(float16_down_down_128_32, Half, kDown, kDown, 128, 32)
PROBE(float16_registers_down_32_64, Half, kInRegisters, kDown, 32, 64)
PROBE(bfloat16_registers_along_64_64, BFloat16, kInRegisters, kAlong, 64, 64)
PROBE(bfloat16_registers_down_128_32, BFloat16, kInRegisters, kDown, 128, 32)
PROBE(float16_stored_along_64_128, Half, kStored, kAlong, 64, 128)

}  // namespace opkiln
#endif
