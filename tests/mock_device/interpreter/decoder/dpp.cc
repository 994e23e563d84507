#include "tests/mock_device/interpreter/decoder/dpp.h"

#include <functional>

#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {
namespace {

constexpr u32 kRow = 16, kBank = 4;

// Returns the function from a lane's place in its row to its source's, which may be outside it.
std::function<u32(u32)> take_pattern(Syntax& syntax) {
  if (const auto list = syntax.modifier("quad_perm")) {  // It reads like `[1,0,3,2]`.
    return [=](u32 at) { return at / 4 * 4 + ((*list)[1 + at % 4 * 2] - '0'); };
  }
  if (syntax.modifier("row_mirror")) return [](u32 at) { return at ^ 15; };
  if (syntax.modifier("row_half_mirror")) return [](u32 at) { return at ^ 7; };
  const std::pair<const char*, u32 (*)(u32, u32)> with_number[] = {
      {"row_shl", [](u32 at, u32 n) { return at + n; }},
      {"row_shr", [](u32 at, u32 n) { return at - n; }},
      {"row_ror", [](u32 at, u32 n) { return (at - n) % kRow; }},
      {"row_xmask", [](u32 at, u32 n) { return at ^ n; }},
      {"row_share", [](u32, u32 n) { return n; }},
      {"row_newbcast", [](u32, u32 n) { return n; }},
  };
  for (const auto& [name, pattern] : with_number) {
    if (const auto text = syntax.modifier(name)) {
      return [pattern, n = u32(parse_integer(*text))](u32 at) { return pattern(at, n); };
    }
  }
  syntax.finish();
  fail("DPP has no pattern");
}

}  // namespace

Dpp::Dpp(const Alu& alu, Syntax& syntax) : alu_(alu) {
  if (alu.sources[0].registers.count != 1 || !alu.sources[0].is_vector()) {
    fail("DPP is implemented only for a source of one VGPR");
  }
  const auto pattern = take_pattern(syntax);
  const u32 rows = syntax.number("row_mask", 15), banks = syntax.number("bank_mask", 15);
  reads_zero_ = syntax.modifier("bound_ctrl").has_value();
  for (u32 lane = 0; lane < syntax.target.lanes; ++lane) {
    const u32 source = pattern(lane % kRow);
    sources_[lane] = lane / kRow * kRow + source % kRow;
    has_source_ |= u64{source < kRow} << lane;
    enabled_ |= u64{rows >> lane / kRow & banks >> lane % kRow / kBank & 1} << lane;
  }
}

void Dpp::operator()(Wave& wave) const {
  if (wave.indexed_operands) fail("DPP on indexed registers is not implemented");
  const u32* const from = wave.vector(alu_.sources[0].registers.first);
  const u64 exec = wave.exec();
  u32 moved[kMaxLanes];
  for (u32 lane = 0; lane < wave.lanes; ++lane) moved[lane] = from[sources_[lane]];
  u64 is_read = has_source_;
  for (u32 lane = 0; (exec & has_source_) != wave.all_lanes() && lane < wave.lanes; ++lane) {
    is_read &= ~((~exec >> sources_[lane] & 1) << lane);
    if (!(is_read >> lane & 1)) moved[lane] = 0;
  }
  Results results;
  alu_.evaluate(wave, results, moved);
  alu_.commit(wave, results, exec & enabled_ & (reads_zero_ ? ~u64{0} : is_read));
}

}  // namespace opkiln::interpreter
