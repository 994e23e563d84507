// Loads and stores, of global memory, LDS and scratch.
#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/mock_device/interpreter/decoder/floats.h"
#include "tests/mock_device/interpreter/decoder/table.h"
#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {
namespace {

// What each lane moves.
struct Width {
  u32 bytes;
  enum Part { kWhole, kSignExtended, kLowHalf, kHighHalf } part = kWhole;
};

// These two move less than a word.
void load_part(const char* from, u32& to, Width width) {
  u32 value = 0;
  width.bytes == 1 ? std::memcpy(&value, from, 1) : std::memcpy(&value, from, 2);
  if (width.part == Width::kSignExtended) value = width.bytes == 1 ? int8_t(value) : i16(value);
  if (width.part == Width::kLowHalf) value |= to & 0xffff0000;
  if (width.part == Width::kHighHalf) value = value << 16 | (to & 0xffff);
  to = value;
}

void store_part(char* to, u32 value, Width width) {
  if (width.part == Width::kHighHalf) value >>= 16;
  width.bytes == 1 ? std::memcpy(to, &value, 1) : std::memcpy(to, &value, 2);
}

// `locate(lane)` gives the bytes of each active lane.
template <typename Locate>
void transfer(Wave& wave, Direction direction, u32 first_register, Width width, Locate locate) {
  // A load may overwrite its own address.
  char* places[kMaxLanes];
  wave.for_active_lanes([&](u32 lane) { places[lane] = locate(lane); });
  u32* data = wave.vector(first_register);
  for (u32 at = 0; at < width.bytes; at += 4, data += wave.lanes) {
    if (width.bytes < 4) {
      wave.for_active_lanes([=, &places](u32 lane) {
        direction == kRead ? load_part(places[lane], data[lane], width)
                           : store_part(places[lane], data[lane], width);
      });
    } else if (direction == kRead) {
      wave.for_active_lanes(
          [=, &places](u32 lane) { std::memcpy(data + lane, places[lane] + at, 4); });
    } else {
      wave.for_active_lanes(
          [=, &places](u32 lane) { std::memcpy(places[lane] + at, data + lane, 4); });
    }
  }
}

// The operands that every vector access begins with.
struct Access {
  Direction direction;
  Width width;
  Operand data = {}, address = {};
  i64 offset = 0;
  Counter counter = kLoadCnt;

  Access(Syntax& syntax, Direction direction, Width width, bool has_data_first = false)
      : direction(direction), width(width) {
    const bool is_address_first = direction == kWrite && !has_data_first;
    if (is_address_first) address = syntax.operand();
    data = direction == kRead ? syntax.loaded_operand() : syntax.operand();
    if (!is_address_first) address = syntax.operand();
    if (!data.is_vector()) fail("the data is not in vector registers");
    offset = syntax.number("offset");
    if (direction == kWrite && syntax.target.generation >= 10) counter = kStoreCnt;
  }

  Registers loaded() const { return direction == kRead ? data.registers : Registers{}; }
};

void ignore_cache_policy(Syntax& syntax) {
  for (const char* name : {"glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope"}) {
    syntax.modifier(name);
  }
}

void issue_global(Wave& wave, const Access& it, u32 lanes) {
  const bool loads = it.direction == kRead;
  (loads ? wave.counts.bytes_loaded : wave.counts.bytes_stored) += lanes * it.width.bytes;
  // Waves on one compute unit share its cache, and see each other's stores in order.
  const char* const hazard = !loads && wave.is_in_wgp_mode ? "a global store" : nullptr;
  wave.waits.issue(it.counter, {it.loaded(), hazard, loads && lanes > 0 ? it.width.bytes : 0});
}

constexpr u32 kZeros[kMaxLanes] = {};

// The address is a pair of VGPRs, or one VGPR added to a pair of SGPRs.
Action global(Syntax& syntax, Direction direction, Width width) {
  const Access it(syntax, direction, width);
  const Operand base = syntax.operand(kB64);
  ignore_cache_policy(syntax);
  return [=](Wave& wave) {
    issue_global(wave, it, std::popcount(wave.exec()));
    const u64 start = base.uniform(wave) + it.offset;
    const u32* const low =
        it.address.is_vector() ? wave.vector(it.address.registers.first) : kZeros;
    const u32* const high = it.address.registers.count == 2 ? low + wave.lanes : kZeros;
    transfer(wave, direction, it.data.registers.first, width, [=, &memory = wave.global](u32 lane) {
      return memory.access(start + (u64{high[lane]} << 32 | low[lane]), width.bytes, direction);
    });
  };
}

// An atomic on a word of global memory. `update` takes the old word and the lane's data. With one
// more operand before the others, the old word is returned, and the instruction counts as a load.
Definition global_atomic(u32 (*update)(u32 old, u64 data, const Target&)) {
  return {kGlobal, [=](Syntax& syntax) {
            const bool returns = syntax.operands_left() == 4;
            const Operand result = returns ? syntax.loaded_operand() : Operand{};
            const Access it(syntax, kWrite, {4});
            const Operand base = syntax.operand(kB64);
            ignore_cache_policy(syntax);
            return [=, target = syntax.target](Wave& wave) {
              wave.counts.bytes_stored += std::popcount(wave.exec()) * 4;
              wave.waits.issue(returns ? kLoadCnt : it.counter,
                               {result.registers, nullptr, returns * 4u});
              wave.for_active_lanes([&](u32 lane) {
                const u64 address = base.uniform(wave) + it.offset + it.address.in_lane(wave, lane);
                if (address % 4) fail("an atomic is misaligned");
                u32& word = *reinterpret_cast<u32*>(wave.global.access(address, 4, kWrite));
                const u32 old =
                    std::exchange(word, update(word, it.data.in_lane(wave, lane), target));
                if (returns) wave.vector(result.registers.first)[lane] = old;
              });
            };
          }};
}

// Before gfx942, CDNA's has no subnormals, whatever the mode.
u32 add_floats(u32 old, u64 data, const Target& target) {
  const f32 a = from_bits<f32>(old), b = from_bits<f32>(data);
  const bool flushes = target.name == "gfx908" || target.name == "gfx90a";
  return bits_of(flushes ? flushed(flushed(a) + flushed(b)) : a + b);
}

// The data is the new word, and then the one that is expected.
u32 compare_and_swap(u32 old, u64 data, const Target&) { return old == data >> 32 ? data : old; }

u32 add_integers(u32 old, u64 data, const Target&) { return old + data; }

void access_scratch(Wave& wave, const Access& it, u32 start) {
  wave.waits.issue(it.counter, {it.loaded()});
  transfer(wave, it.direction, it.data.registers.first, it.width, [&](u32 lane) {
    const u32 address = start + it.offset + it.address.in_lane(wave, lane);
    return wave.scratch.access(lane, address, it.width.bytes);
  });
}

Action scratch(Syntax& syntax, Direction direction, Width width) {
  const Access it(syntax, direction, width);
  const Operand base = syntax.operand();
  ignore_cache_policy(syntax);
  return [=](Wave& wave) { access_scratch(wave, it, base.uniform(wave)); };
}

// Older chips reach scratch as a buffer that interleaves the lanes, so the scalar offset counts the
// whole wave's bytes.
Action buffer(Syntax& syntax, Direction direction, Width width) {
  const Access it(syntax, direction, width, /*has_data_first=*/true);
  const Operand resource = syntax.operand(), base = syntax.operand();
  syntax.modifier("offen");  // It says that the address is a register, and not `off`.
  ignore_cache_policy(syntax);
  return [=](Wave& wave) {
    if (resource.uniform(wave) != kScratchResource) fail("the only buffer implemented is scratch");
    access_scratch(wave, it, base.uniform(wave) / wave.lanes);
  };
}

void issue_lds(Wave& wave, const Access& it) {
  wave.waits.issue(kDsCnt, {it.loaded(), it.direction == kRead ? "an LDS load" : "an LDS store"});
}

Action lds(Syntax& syntax, Direction direction, Width width) {
  return [it = Access(syntax, direction, width)](Wave& wave) {
    issue_lds(wave, it);
    const u32* const addresses = wave.vector(it.address.registers.first);
    transfer(wave, it.direction, it.data.registers.first, it.width, [=, &lds = wave.lds](u32 lane) {
      return lds.access(addresses[lane] + it.offset, it.width.bytes, it.direction);
    });
  };
}

// Each lane's address says which memory it is in. Hardware counts the access on the counters of
// both global memory and LDS. Here it is on LDS's if every lane goes there, and otherwise on the
// other.
Action flat(Syntax& syntax, Direction direction, Width width) {
  const Access it(syntax, direction, width);
  ignore_cache_policy(syntax);
  return [=](Wave& wave) {
    u32 in_global = 0, in_scratch = 0;
    transfer(wave, direction, it.data.registers.first, width, [&](u32 lane) {
      const u64 address = it.address.in_lane(wave, lane) + it.offset,
                aperture = address >> 32 << 32;
      if (aperture == kLdsAperture) return wave.lds.access(address, width.bytes, direction);
      ++(aperture == kScratchAperture ? in_scratch : in_global);
      return aperture == kScratchAperture ? wave.scratch.access(lane, address, width.bytes)
                                          : wave.global.access(address, width.bytes, direction);
    });
    in_global + in_scratch > 0 ? issue_global(wave, it, in_global) : issue_lds(wave, it);
  };
}

// Two accesses from one address, at offsets that count `stride` elements.
Definition lds_pair(Direction direction, u32 bytes, u32 stride) {
  return {kLds, [=](Syntax& syntax) {
            const Access it(syntax, direction, {bytes});
            const u32 first = it.data.registers.first;
            const u32 second =
                direction == kRead ? first + bytes / 4 : syntax.operand().registers.first;
            const i64 offsets[] = {syntax.number("offset0"), syntax.number("offset1")};
            return [=](Wave& wave) {
              issue_lds(wave, it);
              u32 addresses[kMaxLanes];
              std::copy_n(wave.vector(it.address.registers.first), wave.lanes, addresses);
              for (const u32 i : {0, 1}) {
                transfer(wave, direction, i ? second : first, it.width, [&](u32 lane) {
                  const u32 address = addresses[lane] + offsets[i] * stride * bytes;
                  return wave.lds.access(address, bytes, direction);
                });
              }
            };
          }};
}

Action scalar_load(Syntax& syntax, Width width) {
  const Operand data = syntax.loaded_operand(), base = syntax.operand(kB64);
  const Operand index = syntax.operand();
  const i64 offset = syntax.number("offset");
  ignore_cache_policy(syntax);
  return [=](Wave& wave) {
    // The hardware drops the address's low bits, and would load other bytes than were meant.
    const u64 address = base.uniform(wave) + index.uniform(wave) + offset;
    if (address % std::min(width.bytes, 4u)) fail("a scalar load is misaligned");
    wave.waits.issue(kKmCnt, {data.registers});
    const char* const from = wave.global.access(address, width.bytes, kRead);
    if (data.registers.count == 0) return;  // A load into `null` only prefetches.
    u32& to = wave.scalars[data.registers.first];
    if (width.bytes < 4) return load_part(from, to, width);
    std::memcpy(&to, from, width.bytes);
  };
}

// gfx11 renamed the widths, and LDS instructions always had the newer names.
void add_width(Table& table, Direction direction, const char* names, Width width) {
  const auto row = [&](Class kind, Action (*decode)(Syntax&, Direction, Width)) {
    return Definition{kind, [=](Syntax& syntax) { return decode(syntax, direction, width); }};
  };
  const bool loads = direction == kRead;
  table.add(names, {{loads ? "global_load_*" : "global_store_*", row(kGlobal, global)},
                    {loads ? "flat_load_*" : "flat_store_*", row(kGlobal, flat)},
                    {loads ? "scratch_load_*" : "scratch_store_*", row(kScratch, scratch)},
                    {loads ? "buffer_load_*" : "buffer_store_*", row(kScratch, buffer)},
                    {loads ? "ds_read_* ds_load_*" : "ds_write_* ds_store_*", row(kLds, lds)}});
  if (!loads) return;
  const Decoder decode = [=](Syntax& syntax) { return scalar_load(syntax, width); };
  table.add(names, {{"s_load_*", {kScalarLoad, decode}}});
}

}  // namespace

// clang-format off
void add_memory_instructions(Table& table) {
  for (const Direction direction : {kRead, kWrite}) {
    add_width(table, direction, "dword b32",    {4});
    add_width(table, direction, "dwordx2 b64",  {8});
    add_width(table, direction, "dwordx3 b96",  {12});
    add_width(table, direction, "dwordx4 b128", {16});
  }
  add_width(table, kRead,  "dwordx8 b256",                       {32});
  add_width(table, kRead,  "dwordx16 b512",                      {64});
  add_width(table, kRead,  "ubyte u8",                           {1});
  add_width(table, kRead,  "sbyte i8",                           {1, Width::kSignExtended});
  add_width(table, kRead,  "ushort u16",                         {2});
  add_width(table, kRead,  "sshort i16",                         {2, Width::kSignExtended});
  add_width(table, kRead,  "ubyte_d16 d16_u8 u8_d16",            {1, Width::kLowHalf});
  add_width(table, kRead,  "ubyte_d16_hi d16_hi_u8 u8_d16_hi",   {1, Width::kHighHalf});
  add_width(table, kRead,  "short_d16 d16_b16 u16_d16",          {2, Width::kLowHalf});
  add_width(table, kRead,  "short_d16_hi d16_hi_b16 u16_d16_hi", {2, Width::kHighHalf});
  add_width(table, kWrite, "byte b8",                            {1});
  add_width(table, kWrite, "short b16",                          {2});
  add_width(table, kWrite, "byte_d16_hi d16_hi_b8 b8_d16_hi",    {1, Width::kHighHalf});
  add_width(table, kWrite, "short_d16_hi d16_hi_b16 b16_d16_hi", {2, Width::kHighHalf});
  table.add({
      {"global_atomic_add_f32",                           global_atomic(add_floats)},
      {"global_atomic_add global_atomic_add_u32",         global_atomic(add_integers)},
      {"global_atomic_cmpswap global_atomic_cmpswap_b32", global_atomic(compare_and_swap)},
  });
  for (const u32 bytes : {4, 8}) {
    table.add(std::to_string(8 * bytes), {
        {"ds_read2_b* ds_load_2addr_b*",                lds_pair(kRead, bytes, 1)},
        {"ds_read2st64_b* ds_load_2addr_stride64_b*",   lds_pair(kRead, bytes, 64)},
        {"ds_write2_b* ds_store_2addr_b*",              lds_pair(kWrite, bytes, 1)},
        {"ds_write2st64_b* ds_store_2addr_stride64_b*", lds_pair(kWrite, bytes, 64)},
    });
  }
}
// clang-format on

}  // namespace opkiln::interpreter
