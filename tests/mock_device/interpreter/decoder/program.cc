#include "tests/mock_device/interpreter/decoder/program.h"

#include <algorithm>
#include <sstream>

#include "tests/mock_device/interpreter/decoder/dpp.h"
#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {
namespace {

Action decode_one(std::string_view text, const Target& target, Instruction& instruction) {
  Syntax syntax(text, target);
  // An integer instruction with `clamp` saturates, and has a row of its own.
  const Definition* definition = all_instructions().find(syntax.mnemonic() + "+clamp");
  if (!definition || !syntax.modifier("clamp")) {
    definition = all_instructions().find(syntax.mnemonic());
  }
  if (!definition) fail("unknown instruction `", syntax.mnemonic(), "`");
  Action action = definition->decode(syntax);
  // A comparison with DPP has no `_dpp` in its name, but the masks are always printed.
  if (text.find(" row_mask:") != text.npos) {
    if (!action.target<Alu>()) fail("DPP is not implemented for `", syntax.mnemonic(), "`");
    action = Dpp(*action.target<Alu>(), syntax);
  }
  syntax.finish();

  instruction.kind = definition->kind;
  std::ranges::copy_if(syntax.used, std::back_inserter(instruction.used), &Registers::count);
  for (const auto& list : {syntax.used, syntax.loaded}) {
    for (const Registers each : list) {
      if (each.first >= kFirstAgpr) {
        instruction.agprs = std::max(instruction.agprs, each.end() - kFirstAgpr);
      } else if (each.first >= kFirstVgpr) {
        instruction.vgprs = std::max(instruction.vgprs, each.end() - kFirstVgpr);
      }
    }
  }
  return action;
}

Action decode(const Target& target, Instruction& instruction) {
  constexpr std::string_view kDualIssue = " :: ";
  const std::string_view text = instruction.text;
  const size_t middle = text.find(kDualIssue);
  Action first = decode_one(text.substr(0, middle), target, instruction);
  if (middle == text.npos) return first;
  const Action second = decode_one(text.substr(middle + kDualIssue.size()), target, instruction);
  if (!first.target<Alu>() || !second.target<Alu>()) fail("these cannot be issued together");
  return AluPair{*first.target<Alu>(), *second.target<Alu>()};
}

}  // namespace

Program::Program(Target target, const std::string& listing) : target(std::move(target)) {
  std::istringstream lines(listing);
  for (Instruction next = {}; lines >> next.address >> next.bytes >> std::ws; next = {}) {
    std::getline(lines, next.text);
    try {
      next.execute = decode(this->target, next);
    } catch (const Fault& fault) {
      undecoded += std::to_string(next.address) + " " + fault.what() + "\n";
      next.execute = [fault](Wave&) { throw fault; };
    }
    instructions_.push_back(std::move(next));
  }
  for (const Instruction& each : instructions_) {
    by_word_.resize(std::max<size_t>(by_word_.size(), each.address / 4 + 1));
    by_word_[each.address / 4] = &each;
  }
}

void Program::refuse_jump(uint64_t address) {
  fail("there is no instruction at ", std::hex, address, " to go on with");
}

}  // namespace opkiln::interpreter
