// Group-wise quantization to FP4, FP6, FP8 and FP12, with absmax scaling: value = code * scale. A
// code has a sign, an exponent and a mantissa, and is never an infinity or a NaN.
//
// To encode, a row group takes one quantization group, reduces it to its absmax, and then packs
// eight codes a thread at a time. Decoding is elementwise.
//
// Multiplied by a power of two, a code's value is an fp32 number with the code's own exponent
// field. Encoding is then rounding and a shift, and subnormals need no case of their own. Formats
// without subnormals sit one binade higher.
#pragma once

#include "kernels/quantize/group.h"

namespace opkiln {

template <uint32_t kBits>
class SmallFloat {
 public:
  OPKILN_DEVICE explicit SmallFloat(const FloatFormat& format)
      : shift_(23 - format.mantissa_bits), lowest_(format.has_subnormals ? 0 : 1 << 23) {
    const uint32_t bias = (1 << (kBits - 2 - format.mantissa_bits)) - 1;
    down_ = bit_cast<float>((bias << 23) + lowest_);
    up_ = bit_cast<float>(((254 - bias) << 23) - lowest_);
  }

  // Rounds to the nearest code, with ties away from zero. `value` must be in the format's range.
  OPKILN_DEVICE uint32_t nearest(float value) const {
    return code(value, abs(value), 1 << (shift_ - 1));
  }

  OPKILN_DEVICE uint32_t stochastic(float value, float largest, uint32_t noise) const {
    const float lowest = bit_cast<float>(lowest_) * up_;
    const float uniform = static_cast<float>(noise >> 8) * 0x1p-23f - 1.0f;
    // In a format with no zero, a value below the lowest lies between the lowest and its negative.
    const float sign = abs(value) < lowest ? value - uniform * lowest : value;
    return code(sign, min(abs(value), largest), noise >> (32 - shift_));
  }

  OPKILN_DEVICE float decode(uint32_t code) const {
    const uint32_t magnitude = ((code & (kSign - 1)) << shift_) + lowest_;
    return bit_cast<float>(magnitude | (code & kSign) << (32 - kBits)) * up_;
  }

 private:
  static constexpr uint32_t kSign = 1 << (kBits - 1);

  OPKILN_DEVICE uint32_t code(float sign, float magnitude, uint32_t rounding) const {
    const uint32_t bits = bit_cast<uint32_t>(max(magnitude * down_, bit_cast<float>(lowest_)));
    return (bits + (rounding - lowest_)) >> shift_ |
           (bit_cast<uint32_t>(sign) >> (32 - kBits) & kSign);
  }

  uint32_t shift_;
  uint32_t lowest_;  // The fp32 bits that code 0 stands for.
  float down_, up_;
};

// A scale at the end of each group's codes leaves the next group aligned to four bytes at most.
template <typename Row, uint32_t kBits>
using FloatGroup = StoredGroup<Row, kBits, kBits == 6 ? 2 : 4>;

template <uint32_t kBits, typename Row>
OPKILN_DEVICE void encode_floats(Row& row, const FloatEncoding& op) {
  const auto x = row.keep(row.of(op.input));
  const float absmax = range_of(row, x, /*has_offset=*/false).high, largest = op.format.largest;
  const FloatGroup<Row, kBits> group(op.groups, row.index());
  const SmallFloat<kBits> format(op.format);

  // A group of zeros gets a scale of zero, which is exact in any format. Every other scale is kept
  // normal, because a denormal would lose precision.
  const float reach = clamp(absmax, largest * 0x1p-126f, 0x1.fffffep127f);
  const float gain = is_finite(absmax) ? largest / reach : kNan;
  if (row.is_leader()) {
    group.write_scale(absmax == 0.0f ? 0.0f : is_finite(absmax) ? reach / largest : kNan);
  }

  row.for_each([&](CodesAt at) {
    const auto values = map([&](float value) { return value * gain; }, x(at));
    Codes codes = map([&](float value) { return format.nearest(value); }, values);
    if constexpr (!Row::kIsAligned) {
      if (op.seed != nullptr) {
        const GroupNoise noise(op.seed, row.index());
#pragma unroll
        for (uint32_t i = 0; i < kCodesInPacket; ++i) {
          codes.elements[i] = format.stochastic(values.elements[i], largest, noise(at.column + i));
        }
      }
    }
    // The sign of a NaN differs between devices, and the bytes should not.
    group.write(at, is_finite(absmax) ? pack<kBits>(padded(codes, at, 0)) : Words<kBits>{});
  });
}

template <uint32_t kBits, typename Row>
OPKILN_DEVICE void decode_floats(Row& row, const FloatDecoding& op) {
  if (!row.exists()) return;
  uint64_t index = row.index();
  bool is_there = true;
  if (op.chosen_slices != nullptr) {
    const uint32_t slice = load(op.chosen_slices + row.index() / op.groups_in_slice);
    is_there = slice < op.slices;
    index = is_there ? uint64_t{slice} * op.groups_in_slice + row.index() % op.groups_in_slice : 0;
  }
  const FloatGroup<Row, kBits> group(op.groups, index);
  const auto words = row.keep(group);
  const float scale = is_there ? group.scale() : kNan;
  const SmallFloat<kBits> format(op.format);

  row.for_each([&](CodesAt at) {
    const Codes codes = unpack<kBits>(words(at));
    Floats<kCodesInPacket> values;
#pragma unroll
    for (uint32_t i = 0; i < kCodesInPacket; ++i) {
      values.elements[i] = format.decode(codes.elements[i]) * scale;
    }
    row.of(op.output).write(at, values);
  });
}

}  // namespace opkiln
