#include "tests/mock_device/interpreter/decoder/alu.h"

#include <immintrin.h>

#include <algorithm>
#include <span>

#include "tests/mock_device/interpreter/decoder/floats.h"
#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {
namespace {

// A wave is a whole number of the host's vectors, and a scalar is lane 0 of one.
using Words = u32 __attribute__((ext_vector_type(8)));
constexpr uint32_t kWords = 8;
constexpr Words kLaneBits = {1, 2, 4, 8, 16, 32, 64, 128};

Words load(const u32* from) { return Words(_mm256_loadu_si256((const __m256i*)from)); }
void store(u32* to, Words words) { _mm256_storeu_si256((__m256i*)to, __m256i(words)); }

// Returns all ones in those of eight lanes whose bits are set.
Words lanes_of(uint64_t mask) { return std::bit_cast<Words>((u32(mask) & kLaneBits) != 0); }

// Calls `function(lane)` for the first lane of each vector, which for a scalar is three too many.
template <typename Function>
[[gnu::always_inline]] inline void for_vectors(uint32_t lanes, Function function) {
#pragma unroll
  for (uint32_t at = 0; at < 32; at += kWords) function(at);
  if (lanes <= 32) return;
#pragma unroll
  for (uint32_t at = 32; at < kMaxLanes; at += kWords) function(at);
}

template <typename Function>
void transform(const u32* from, u32* to, uint32_t lanes, Function function) {
  for_vectors(lanes, [&](uint32_t at) { store(to + at, function(load(from + at))); });
}

void fill(u32* to, uint32_t lanes, u32 word) {
  for_vectors(lanes, [&](uint32_t at) { store(to + at, word); });
}

// Replaces each lane's float. Only `clamp` and modes other than the default come this slow way.
template <typename Function>
void map_floats(Source from, Results& to, uint32_t bits, uint32_t lanes, Function function) {
  for (uint32_t lane = 0; lane < lanes; ++lane) {
    const u64 low = from.low[lane];
    const u64 mapped = bits == 16 ? bits_of(function(from_bits<f16>(low)))
                       : bits == 32
                           ? bits_of(function(from_bits<f32>(low)))
                           : bits_of(function(from_bits<f64>(low | u64{from.high[lane]} << 32)));
    to.low[lane] = mapped;
    to.high[lane] = mapped >> 32;
  }
}

[[gnu::always_inline]] inline Source broadcast(uint64_t value, Type type, uint32_t lanes,
                                               Results& buffer) {
  if (type.kind == Type::kFlag) {
    for_vectors(lanes, [&](uint32_t at) { store(buffer.low + at, lanes_of(value >> at)); });
  } else {
    fill(buffer.low, lanes, value);
    if (type.bits == 64) fill(buffer.high, lanes, value >> 32);
  }
  return {buffer.low, buffer.high};
}

// This and the next function are out of line, as most instructions need neither.
[[gnu::noinline]] Source modify(Source source, const Operand& operand, FloatMode mode,
                                uint32_t lanes, Results& buffer) {
  const auto replace = [&](const u32*& words, u32* space, auto function) {
    transform(words, space, lanes, function);
    words = space;
  };
  if (operand.width < 32) {
    const u32 mask = (1u << operand.width) - 1, sign = operand.sign_extends << (operand.width - 1);
    replace(source.low, buffer.low,
            [&](Words x) { return ((x >> u32{operand.offset} & mask) ^ sign) - sign; });
  }
  if (operand.type.kind == Type::kFloat && !mode.is_default()) {
    const uint32_t bits = operand.widens ? 16 : operand.type.bits;
    map_floats(source, buffer, bits, lanes, [&](auto x) {
      if (mode.flushes_inputs(bits)) x = flushed(x);
      return mode.ieee ? x : quieted(x);
    });
    source = {buffer.low, buffer.high};
  }
  if (operand.widens) {
    replace(source.low, buffer.low, [](Words x) {
      using Halves = u16 __attribute__((ext_vector_type(8)));
      const auto halves = std::bit_cast<__m128i>(__builtin_convertvector(x, Halves));
      return std::bit_cast<Words>(_mm256_cvtph_ps(halves));
    });
  }
  if (operand.absolute || operand.negated) {
    const u32 sign = 1u << (operand.type.bits - 1) % 32, kept = ~(sign * operand.absolute);
    const auto apply = [&](Words x) { return (x & kept) ^ (sign * operand.negated); };
    operand.type.bits == 64 ? replace(source.high, buffer.high, apply)
                            : replace(source.low, buffer.low, apply);
  }
  return source;
}

[[gnu::noinline]] void run_in_mode(const Alu& alu, FloatMode mode, const Source* sources,
                                   Results& results, uint32_t lanes) {
  constexpr u32 kHosts[] = {_MM_ROUND_NEAREST, _MM_ROUND_UP, _MM_ROUND_DOWN, _MM_ROUND_TOWARD_ZERO};
  const uint32_t bits = alu.formula.result.bits;
  _MM_SET_ROUNDING_MODE(kHosts[u32(mode.rounding(bits))]);
  alu.formula.loop(sources, results, lanes);
  _MM_SET_ROUNDING_MODE(_MM_ROUND_NEAREST);
  map_floats({results.low, results.high}, results, bits, lanes, [&]<typename T>(T x) {
    if (alu.clamps && (mode.dx10_clamp || !is_nan(x))) x = min_number(max_number(x, T(0)), T(1));
    return mode.flushes_results(bits) ? flushed(x) : x;
  });
}

void write_lanes(Wave& wave, const Operand& operand, uint32_t number, const u32* from,
                 uint64_t exec) {
  u32* const to = wave.vector(number);
  if (operand.width == 32 && exec == wave.all_lanes()) {
    return transform(from, to, wave.lanes, [](Words x) { return x; });
  }
  const u32 mask = ~0u >> (32 - operand.width) << operand.offset;
  const u32 changed = operand.preserves ? mask : ~0u;
  for (uint32_t at = 0; at < wave.lanes; at += kWords) {
    const Words active = lanes_of(exec >> at) & changed;
    const Words value = load(from + at) << u32{operand.offset} & mask;
    store(to + at, (load(to + at) & ~active) | (value & active));
  }
}

uint64_t mask_of(const u32* flags, uint32_t lanes) {
  uint64_t mask = 0;
  for (uint32_t at = 0; at < lanes; at += kWords) {
    mask |= uint64_t(_mm256_movemask_ps(std::bit_cast<__m256>(load(flags + at)))) << at;
  }
  return mask;
}

void commit_scalar(const Alu& alu, Wave& wave, const Results& results) {
  if (alu.result.registers.count == 0) return;
  const u64 high = alu.result.type.bits == 64 ? results.high[0] : 0;
  wave.set_scalar(alu.result.registers, results.low[0] | high << 32);
}

bool is_modified(const Operand& operand) {
  return operand.width < 32 || operand.absolute || operand.negated;
}

template <uint32_t kSources>
struct PlainScalar {
  Alu alu;

  void operator()(Wave& wave) const {
    if (!wave.mode.is_default()) return alu(wave);
    u32 words[kSources][2];
    Source values[kSources];
#pragma unroll
    for (uint32_t i = 0; i < kSources; ++i) {
      const Operand& source = alu.sources[i];
      const u64 value = source.uniform(wave) & (source.type.kind == Type::kFlag ? 1 : ~u64{0});
      words[i][0] = value, words[i][1] = value >> 32;
      values[i] = {words[i], words[i] + 1};
    }
    Results results;
    alu.formula.loop(values, results, 1);
    commit_scalar(alu, wave, results);
    if (alu.formula.has_flag) wave.set_scalar(alu.flag.registers, results.flags[0] & 1);
  }
};

// `kUniform` has a bit for each source that is the same in every lane.
template <uint32_t kSources, uint32_t kUniform>
struct PlainVector {
  Alu alu;

  void operator()(Wave& wave) const {
    if (wave.indexed_operands || !wave.mode.is_default()) return alu(wave);
    const uint32_t lanes = wave.lanes;
    Results buffers[kSources], results;
    Source values[kSources];
#pragma unroll
    for (uint32_t i = 0; i < kSources; ++i) {
      const Operand& source = alu.sources[i];
      if (kUniform >> i & 1) {
        values[i] = broadcast(source.uniform(wave), source.type, lanes, buffers[i]);
      } else {
        const u32* const low = wave.vector(source.registers.first);
        values[i] = {low, low + lanes};
      }
    }
    alu.formula.loop(values, results, lanes);
    [[clang::always_inline]] alu.commit(wave, results, wave.exec());
  }
};

template <uint32_t kSources, uint32_t kUniform = 0>
Action plain(const Alu& alu, uint32_t uniform) {
  if (alu.is_scalar) return PlainScalar<kSources>{alu};
  if constexpr (kUniform + 1 < 1 << kSources) {
    if (uniform != kUniform) return plain<kSources, kUniform + 1>(alu, uniform);
  }
  return PlainVector<kSources, kUniform>{alu};
}

}  // namespace

Action specialized(const Alu& alu) {
  const std::span sources(alu.sources, alu.formula.source_count);
  if (alu.clamps || std::ranges::any_of(sources, is_modified)) return alu;
  uint32_t uniform = 0;
  for (uint32_t i = 0; i < sources.size(); ++i) uniform |= !sources[i].is_vector() << i;
  if (alu.is_scalar && (alu.result.is_vector() || uniform + 1 != 1u << sources.size())) return alu;
  if (sources.size() == 1) return plain<1>(alu, uniform);
  if (sources.size() == 2) return plain<2>(alu, uniform);
  return sources.size() == 3 ? plain<3>(alu, uniform) : alu;
}

void Alu::evaluate(Wave& wave, Results& results, const u32* first_source) const {
  const uint32_t lanes = is_scalar ? 1 : wave.lanes;
  Results buffers[kMaxSources];
  Source values[kMaxSources];
  const bool is_default_mode = wave.mode.is_default();
  for (uint32_t i = 0; i < formula.source_count; ++i) {
    const Operand& source = sources[i];
    if (source.is_vector()) {
      const u32* const low =
          i == 0 && first_source ? first_source : wave.vector(source.registers.first);
      values[i] = {low, low + lanes};
    } else {
      values[i] = broadcast(source.uniform(wave), source.type, lanes, buffers[i]);
    }
    if (is_modified(source) || !is_default_mode) {
      values[i] = modify(values[i], source, wave.mode, lanes, buffers[i]);
    }
  }
  if (formula.result.kind == Type::kFloat && (clamps || !is_default_mode)) {
    run_in_mode(*this, wave.mode, values, results, lanes);
  } else {
    formula.loop(values, results, lanes);
  }
}

void Alu::run_indexed(Wave& wave, uint32_t operands, uint32_t index) const {
  Alu moved = *this;
  Operand* const all[] = {moved.sources, moved.sources + 1, moved.sources + 2, &moved.result};
  for (uint32_t i = 0; i < std::size(all); ++i) {
    Registers& registers = all[i]->registers;
    if (!(operands >> i & 1) || all[i]->is_vector() == is_scalar) continue;
    const uint32_t end = is_scalar ? kVcc : kFirstVgpr + wave.vgprs;
    if (uint64_t{registers.end()} + index > end) fail("index ", index, " is beyond the registers");
    registers.first += index;
    wave.waits.check(registers);
  }
  Results results;
  moved.evaluate(wave, results);
  moved.commit(wave, results);
}

void Alu::commit(Wave& wave, const Results& results, uint64_t writers) const {
  if (is_product) wave.waits.note_product();
  if (result.is_vector()) {
    write_lanes(wave, result, result.registers.first, results.low, writers);
    if (result.type.bits == 64) {
      write_lanes(wave, result, result.registers.first + 1, results.high, writers);
    }
  } else {
    commit_scalar(*this, wave, results);
  }
  if (!formula.has_flag) return;
  // An inactive lane's bit of a mask becomes zero.
  wave.set_scalar(flag.registers,
                  is_scalar ? results.flags[0] & 1 : mask_of(results.flags, wave.lanes) & writers);
}

}  // namespace opkiln::interpreter
