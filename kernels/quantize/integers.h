// Group-wise integer quantization, to codes of 4 or 8 bits in two's complement:
//
//   value = code * step + offset
//
// Symmetric quantization scales by the group's absmax, and has no offset. Asymmetric quantization
// scales by its min and max, and the offset is their midpoint. To encode, a row group takes one
// quantization group, reduces it to its range, and then packs eight codes a thread at a time.
// Decoding is elementwise.
#pragma once

#include "kernels/quantize/group.h"

namespace opkiln {

// Adding 2^23 to a small number rounds it to an integer, ties to even, and leaves that integer in
// the low bits. Conversion instructions would run at an eighth of the rate of additions.
constexpr float kIntegerShift = 0x1p23f;
constexpr uint32_t kIntegerShiftBits = 0x4b000000;

// Of two 4-bit codes, the earlier has the high half of their byte.
template <uint32_t kBits>
constexpr uint32_t kIntegerSwap = kBits == 4;

OPKILN_DEVICE float reciprocal(float x, bool quickly) {
  return quickly ? quick_reciprocal(x) : 1.0f / x;
}

template <uint32_t kBits>
struct IntegerScale {
  // Arithmetic uses code + kMiddle, which is never negative, and differs from the two's complement
  // code only in its top bit.
  static constexpr float kMiddle = 1 << (kBits - 1);
  static constexpr uint32_t kTopBits = kBits == 4 ? 0x88888888 : 0x80808080;

  static OPKILN_DEVICE Words<kBits> flip_top_bits(Words<kBits> words) {
#pragma unroll
    for (uint32_t& word : words.elements) word ^= kTopBits;
    return words;
  }

  OPKILN_DEVICE Floats<kCodesInPacket> decode(const Words<kBits>& words) const {
    const Codes codes = unpack<kBits, kIntegerSwap<kBits>>(flip_top_bits(words));
    Floats<kCodesInPacket> values;
#pragma unroll
    for (uint32_t i = 0; i < kCodesInPacket; ++i) {
      const float shifted = bit_cast<float>(codes.elements[i] | kIntegerShiftBits);
      values.elements[i] = fma(shifted - (kIntegerShift + kMiddle), step, offset);
    }
    return values;
  }

  float step, offset;
};

template <uint32_t kBits>
class IntegerEncoder : public IntegerScale<kBits> {
  using IntegerScale<kBits>::kMiddle;

 public:
  OPKILN_DEVICE IntegerEncoder(Range range, bool divides_quickly) {
    // The ends are halved first, and the reach is bounded, so that nothing here overflows.
    const float reach = 0.5f * range.high - 0.5f * range.low;
    gain_ = kMiddle * reciprocal(clamp(reach, 0x1p-119f, 0x1.fffp127f), divides_quickly);
    if (range.high == range.low) gain_ = 1.0f;
    const bool is_ordinary = is_finite(range.high);
    this->step = is_ordinary ? reciprocal(gain_, divides_quickly) : kNan;
    this->offset = is_ordinary ? 0.5f * range.high + 0.5f * range.low : 0.0f;
    if (!is_ordinary) gain_ = kNan;
  }

  template <typename T>
  OPKILN_DEVICE Words<kBits> encode(CodesAt at, const Vector<T, kCodesInPacket>& values) const {
    const auto code = [&](float value) {
      const float steps = clamp((value - this->offset) * gain_, -kMiddle, kMiddle - 1.0f);
      return bit_cast<uint32_t>(steps + (kIntegerShift + kMiddle)) - kIntegerShiftBits;
    };
    const Codes codes = padded(map(code, values), at, 1 << (kBits - 1));
    return this->flip_top_bits(pack<kBits, kIntegerSwap<kBits>>(codes));
  }

 private:
  float gain_;
};

template <typename Row, uint32_t kBits>
using IntegerGroup = StoredGroup<Row, kBits, kBits>;

OPKILN_DEVICE uint32_t shuffled(const Shuffle& shuffle, uint32_t group) {
  const auto [run, stages, nodes, devices] = shuffle;
  if (run == 0) return group;
  const uint32_t y = group / run % stages, z = group / run / stages;
  return ((y * devices + z % devices) * nodes + z / devices) * run + group % run;
}

// Stores the group's scale, and returns the encoder of its values.
template <uint32_t kBits, typename Row, typename Source>
OPKILN_DEVICE IntegerEncoder<kBits> fit(Row& row, const IntegerEncoding& op, const Source& x,
                                        const IntegerGroup<Row, kBits>& group) {
  const IntegerEncoder<kBits> encoder(range_of(row, x, op.has_offset), op.divides_quickly);
  if (row.is_leader()) {
    group.write_scale(encoder.step);
    if (op.has_offset) group.write_scale(encoder.offset, 1);
  }
  return encoder;
}

template <uint32_t kBits, typename Row>
OPKILN_DEVICE void encode_integers(Row& row, const IntegerEncoding& op) {
  const auto x = row.keep(row.of(op.input));
  const IntegerGroup<Row, kBits> group(op.groups, shuffled(op.shuffle, row.index()));
  const auto encoder = fit<kBits>(row, op, x, group);
  row.for_each([&](CodesAt at) { group.write(at, encoder.encode(at, x(at))); });
}

// Quantization with error feedback (LoCo): encodes input + error, and updates the error as a moving
// average of what the encoding loses.
template <uint32_t kBits>
OPKILN_DEVICE void encode_with_feedback(rows::Streamed& row, const IntegerEncoding& op) {
  const uint32_t destination = shuffled(op.shuffle, row.index());
  const rows::AnySpan input = row.of(op.input), error = row.of(op.error, destination);
  const auto x = [&](CodesAt at) { return input.rounded(Sum{}(input(at), error(at))); };
  const IntegerGroup<rows::Streamed, kBits> group(op.groups, destination);
  const auto encoder = fit<kBits>(row, op, x, group);

  const auto remember = [&](float old, float value, float decoded) {
    const float lost = value - decoded;  // One overflow must not spoil every later step.
    return is_finite(lost) ? fma(1.0f - op.error_decay, lost, op.error_decay * old) : old;
  };
  row.for_each([&](CodesAt at) {
    const auto values = x(at);
    const auto words = encoder.encode(at, values);
    group.write(at, words);
    error.write(at, map(remember, error(at), values, input.rounded(encoder.decode(words))));
  });
}

template <uint32_t kBits, typename Row>
OPKILN_DEVICE IntegerScale<kBits> scale_of(const IntegerGroup<Row, kBits>& group, bool has_offset) {
  return {group.scale(), has_offset ? group.scale(1) : 0.0f};
}

template <uint32_t kBits, typename Row>
OPKILN_DEVICE void decode_integers(Row& row, const IntegerDecoding& op) {
  if (!row.exists()) return;
  const IntegerGroup<Row, kBits> group(op.groups, row.index());
  const auto words = row.keep(group);
  const auto scale = scale_of<kBits, Row>(group, op.has_offset);
  row.for_each([&](CodesAt at) { row.of(op.output).write(at, scale.decode(words(at))); });
}

// Dequantizes and sums `op.parts` tensors, for ZeRO++'s quantized reduction. Each term and each
// partial sum is rounded to the output's dtype.
template <uint32_t kBits>
OPKILN_DEVICE void add_decoded(rows::Streamed& row, const IntegerDecoding& op) {
  const rows::AnySpan output = row.of(op.output);
  row.for_each([&](CodesAt at) {
    Floats<kCodesInPacket> sum{};
    for (uint64_t part = 0; part < op.parts; ++part) {
      const IntegerGroup<rows::Streamed, kBits> group(op.groups, part * op.grid.rows + row.index());
      const auto term = scale_of<kBits, rows::Streamed>(group, op.has_offset).decode(group(at));
      sum = output.rounded(Sum{}(sum, output.rounded(term)));
    }
    output.write(at, sum);
  });
}

template <uint32_t kBits>
OPKILN_DEVICE void decode_unsigned(rows::Streamed& row, const UnsignedDecoding& op) {
  if (!row.exists()) return;
  const IntegerGroup<rows::Streamed, kBits> group(op.groups, row.index());
  const float scale = widen(load(reinterpret_cast<const Half*>(op.groups.scales) + row.index()));
  const float minimum = widen(load(static_cast<const Half*>(op.minima) + row.index()));
  row.for_each([&](CodesAt at) {
    const Codes codes = unpack<kBits, kIntegerSwap<kBits>>(group(at));
    Floats<kCodesInPacket> values;
#pragma unroll
    for (uint32_t i = 0; i < kCodesInPacket; ++i) {
      const float quotient = static_cast<float>(codes.elements[i]) / scale;
      values.elements[i] = widen(round_to<Half>(quotient)) + minimum;
    }
    row.of(op.output).write(at, values);
  });
}

}  // namespace opkiln
