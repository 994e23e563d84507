#include "tests/mock_device/interpreter/decoder/program.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <ranges>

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
  if (middle == text.npos) return first.target<Alu>() ? specialized(*first.target<Alu>()) : first;
  const Action second = decode_one(text.substr(middle + kDualIssue.size()), target, instruction);
  if (!first.target<Alu>() || !second.target<Alu>()) fail("these cannot be issued together");
  return AluPair{*first.target<Alu>(), *second.target<Alu>()};
}

// Such a line has a tab, the text, ` // `, the address, a colon, the words and perhaps a label.
std::optional<Instruction> parse_line(std::string_view line) {
  constexpr size_t kCharactersForAWord = std::string_view(" BF810000").size();
  const size_t comment = line.find("// "), colon = line.find(':', comment);
  if (!line.starts_with('\t') || colon == line.npos) return std::nullopt;
  Instruction instruction = {};
  instruction.text = line.substr(1, line.find_last_not_of(' ', comment - 1));
  std::from_chars(&line[comment + 3], &line[colon], instruction.address, 16);
  const size_t end = std::min(line.find_first_not_of(" 0123456789ABCDEF", colon + 1), line.size());
  instruction.bytes = (end - colon - 1) / kCharactersForAWord * 4;
  return instruction;
}

}  // namespace

Program::Program(Target target, std::string_view listing) : target(std::move(target)) {
  instructions_.reserve(std::ranges::count(listing, '\n') + 1);
  for (const auto line : std::views::split(listing, '\n')) {
    std::optional<Instruction> next = parse_line(std::string_view(line.begin(), line.end()));
    if (!next) continue;
    try {
      next->execute = decode(this->target, *next);
    } catch (const Fault& fault) {
      undecoded += std::string(fault.what()) + "\t" + next->text + "\n";
      next->execute = [fault](Wave&) { throw fault; };
    }
    instructions_.push_back(std::move(*next));
  }
  if (instructions_.empty()) return;
  const auto [first, last] = std::ranges::minmax_element(instructions_, {}, &Instruction::address);
  start_ = first->address;
  by_word_.resize((last->address - start_) / 4 + 1);
  for (const Instruction& each : instructions_) by_word_[(each.address - start_) / 4] = &each;
}

void Program::refuse_jump(uint64_t address) {
  fail("there is no instruction at ", std::hex, address, " to go on with");
}

}  // namespace opkiln::interpreter
