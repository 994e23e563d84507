// AdamW with both moments in 8 bits (codebook.h), as a multi-tensor kernel. It decodes the moments,
// applies kernels/adam/rule.h in fp32, and encodes them again.
//
// Each group of 256 neighbouring elements has two scales, which are its moments' largest
// magnitudes. On a GPU, 32 lanes take a group, and keep it in registers while they find the new
// scales with shuffles. On the CPU, one thread takes it in two vectorized loops.
#include "kernels/adam/rule.h"
#include "kernels/adam8bit/codebook.h"
#include "kernels/multi_tensor/elementwise.h"
#include "kernels/rows/span.h"

namespace opkiln {

using multi_tensor::kThreads;
using rows::Floats;

enum Operand { kParam, kGrad, kFirstCodes, kSecondCodes, kScales };
static_assert(kScales == multi_tensor::kScalesOperand);

constexpr uint32_t kGroupSize = 256;
constexpr uint32_t kLanes = OPKILN_ON_CPU ? 1 : 32, kWidth = kGroupSize / kLanes;
constexpr uint32_t kTileSize =
    OPKILN_ON_CPU ? multi_tensor::kCpuTileSize : multi_tensor::kLongTileSize;
constexpr uint32_t kSmallestNormalBits = 1 << 23;

#if OPKILN_ON_CPU
#define OPKILN_EACH_ELEMENT _Pragma("clang loop vectorize(assume_safety) interleave(disable)")
#else
#define OPKILN_EACH_ELEMENT _Pragma("unroll")
#endif

// A lane's kWidth elements of each operand. Unless kIsWhole, they may be misaligned, and only
// `count` of them exist.
template <bool kIsWhole>
struct Lane {
  const multi_tensor::TableRow& row;
  uint32_t start, count;

  template <typename T>
  OPKILN_DEVICE Vector<T, kWidth> read(Operand operand) const {
    const T* elements = static_cast<const T*>(row.operands[operand]);
    if constexpr (kIsWhole) return load<kWidth>(elements + start);
    if (count == 0) return {};
    return rows::load_anywhere<kWidth>(elements, {start, count, 0});
  }

  template <typename T>
  OPKILN_DEVICE void write(Operand operand, const Vector<T, kWidth>& values) const {
    T* elements = static_cast<T*>(row.operands[operand]);
    if constexpr (kIsWhole) return store(elements + start, values);
    rows::store_anywhere<kWidth>(elements, {start, count, 0}, values);
  }
};

// The largest magnitude in a group. It is normal, so that its reciprocal is finite.
OPKILN_DEVICE float scale_of(const Floats<kWidth>& moments) {
  // Magnitudes are ordered as their bits are, and a NaN comes last, so it is not lost.
  uint32_t largest = kSmallestNormalBits;
  const auto raise = [&](uint32_t bits) { largest = bits > largest ? bits : largest; };
  OPKILN_EACH_ELEMENT
  for (uint32_t i = 0; i < kWidth; ++i) raise(bit_cast<uint32_t>(abs(moments[i])));
#pragma unroll
  for (uint32_t mask = kLanes / 2; mask > 0; mask /= 2) raise(shuffle_xor(largest, mask));
  return bit_cast<float>(largest);
}

// Rounded to the nearest level, a second moment would hardly ever move, as a step changes it by a
// thousandth and the levels are a hundredth apart. So the dither goes round the unit interval by
// the golden ratio at each step. That is as unbiased as a random one, and its errors cancel within
// a few steps. It stays clear of 0 and 1, so that a value on a level keeps it through fp32's
// rounding.
OPKILN_DEVICE float dither_of(uint32_t step, uint32_t element_of_group) {
  const uint32_t turn = (step + 97 * element_of_group) * kGolden;
  return (static_cast<float>(turn >> 22) + 0.5f) / 1024;
}

// The step as Adam's rule takes it, but with the hardware's reciprocal. This kernel has more
// arithmetic than its bytes can hide, and the moments are far less exact than that instruction. As
// in bitsandbytes, weight decay is always decoupled, so `l2_decay` is not read.
class QuickRule : public AdamRule<false> {
 public:
  OPKILN_DEVICE QuickRule(const Options& options, const multi_tensor::StepContext& step)
      : AdamRule(options, step) {}

  OPKILN_DEVICE void update(Element& x) const {
    update_moments(options_.moments, x.grad, x.state);
    const float direction = x.state[kExpAvg] * quick_reciprocal(sqrt(x.state[kExpAvgSq]) + eps_);
    x.param = fma(-correction_.step_size, direction,
                  multi_tensor::with_decoupled_decay(x.param, lr_times_decay_));
  }
};

// What all the elements of a tile have in common.
struct Step {
  multi_tensor::StepContext context;
  multi_tensor::Noise noise;
  QuickRule rule;
  const Codebook& codebook;
};

// Every lane of the warp must call it.
template <typename T, bool kIsStochastic, bool kIsWhole>
OPKILN_DEVICE void update_lane(const Step& step, const Lane<kIsWhole>& lane) {
  const auto params = lane.template read<T>(kParam), grads = lane.template read<T>(kGrad);
  auto first_codes = lane.template read<uint8_t>(kFirstCodes);
  auto second_codes = lane.template read<uint8_t>(kSecondCodes);
  float* const scales = static_cast<float*>(lane.row.operands[kScales]) +
                        lane.start / kGroupSize * multi_tensor::kScalesInGroup;
  const auto old_scales = lane.count > 0 ? Floats<2>{load(scales), load(scales + 1)} : Floats<2>{};

  // Past a tensor's end, a lane has zeros or repeats its last element, so no scale grows.
  Floats<kWidth> first, second;
  Vector<T, kWidth> updated;
  OPKILN_EACH_ELEMENT
  for (uint32_t i = 0; i < kWidth; ++i) {
    QuickRule::Element x{widen(params[i]),
                         widen(grads[i]) * step.context.grad_factor,
                         {step.codebook.first_moment(first_codes[i]) * old_scales[0],
                          step.codebook.second_moment(second_codes[i]) * old_scales[1]}};
    step.rule.update(x);
    first[i] = x.state[kExpAvg];
    second[i] = x.state[kExpAvgSq];
    if constexpr (kIsStochastic) {
      const uint32_t hash = step.noise.of_element(lane.start + i);
      updated[i] = round_stochastically(x.param, multi_tensor::Noise::for_operand(hash, 0));
    } else {
      updated[i] = round_to<T>(x.param);
    }
  }
  lane.write(kParam, updated);

  const float first_scale = scale_of(first), first_inverse = quick_reciprocal(first_scale);
  const float second_scale = scale_of(second), second_inverse = quick_reciprocal(second_scale);
  const auto number = static_cast<uint32_t>(step.context.number);
  OPKILN_EACH_ELEMENT
  for (uint32_t i = 0; i < kWidth; ++i) {
    const float dither = dither_of(number, thread_index() % kLanes * kWidth + i);
    first_codes[i] = step.codebook.encode_first(first[i] * first_inverse, dither);
    second_codes[i] = step.codebook.encode_second(second[i] * second_inverse, dither);
  }
  lane.write(kFirstCodes, first_codes);
  lane.write(kSecondCodes, second_codes);
  if (lane.count > 0 && thread_index() % kLanes == 0) {
    store(scales, first_scale);
    store(scales + 1, second_scale);
  }
}

template <typename T, bool kIsStochastic>
OPKILN_DEVICE void update_tile(const multi_tensor::Arguments<AdamOptions>& arguments) {
  if (multi_tensor::is_skipped(arguments.step.skip)) return;
  const multi_tensor::TableRow row = multi_tensor::row_of_block(arguments.table);
  const uint32_t tile = (block_index() - row.first_block) * kTileSize;
  const multi_tensor::StepContext context(arguments.table, arguments.step, row, tile);
  Codebook& codebook = shared<Codebook>();
  for (uint32_t i = thread_index(); i < Codebook::kEntries; i += kBlockSize<kThreads>) {
    codebook.fill(i);
  }
  const Step step{context,
                  {arguments.step.seed, context.number, row.origin},
                  {arguments.options, context},
                  codebook};
  block_barrier();

  uintptr_t low_bits = 0;
#pragma unroll
  for (uint32_t i = 0; i < kScales; ++i) low_bits |= reinterpret_cast<uintptr_t>(row.operands[i]);
  const bool is_whole = low_bits % kWidestAccess == 0 && row.size - tile >= kTileSize;
  constexpr uint32_t kStride = kBlockSize<kThreads> * kWidth;
  const auto for_each_start = [&](auto visit) {
#pragma unroll 1
    for (uint32_t done = 0; done < kTileSize && tile + done < row.size; done += kStride) {
      visit(tile + done + thread_index() * kWidth);
    }
  };
  if (is_whole) {
    return for_each_start([&](uint32_t start) {
      update_lane<T, kIsStochastic>(step, Lane<true>{row, start, kWidth});
    });
  }
  for_each_start([&](uint32_t start) {
    const uint32_t rest = start < row.size ? row.size - start : 0;
    update_lane<T, kIsStochastic>(step, Lane<false>{row, start, rest < kWidth ? rest : kWidth});
  });
}

#define OPKILN_ADAM8BIT_KERNEL(name, T, is_stochastic)                  \
  OPKILN_KERNEL(name, kThreads, multi_tensor::Arguments<AdamOptions>) { \
    update_tile<T, is_stochastic>(arguments);                           \
  }

OPKILN_ADAM8BIT_KERNEL(adam8bit_float32_state_uint8, float, false)
OPKILN_ADAM8BIT_KERNEL(adam8bit_float16_state_uint8, Half, false)
OPKILN_ADAM8BIT_KERNEL(adam8bit_bfloat16_state_uint8, BFloat16, false)
OPKILN_ADAM8BIT_KERNEL(adam8bit_bfloat16_state_uint8_stochastic, BFloat16, true)

}  // namespace opkiln
