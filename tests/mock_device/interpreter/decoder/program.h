// A code object's instructions, decoded from their disassembly.
#pragma once

#include <string_view>
#include <vector>

#include "tests/mock_device/interpreter/decoder/table.h"

namespace opkiln::interpreter {

struct Instruction {
  Action execute;
  Class kind;
  uint32_t bytes;
  uint32_t vgprs, agprs;        // How many a wave needs to have for it.
  std::vector<Registers> used;  // These must have been waited for.
  uint32_t address;
  std::string text;
};

class Program {
 public:
  // `listing` is what the disassembler printed for some functions.
  Program(Target target, std::string_view listing);

  const Target target;
  std::string undecoded;  // Each line has what is wrong with an instruction, a tab and its text.

  const std::vector<Instruction>& instructions() const { return instructions_; }

  // Returns the instruction at an offset into the loaded code object.
  const Instruction& at(uint64_t address) const {
    const uint64_t word = (address - start_) / 4;
    if (address % 4 || word >= by_word_.size() || !by_word_[word]) refuse_jump(address);
    return *by_word_[word];
  }

  // Does the same, and sooner if there has been no jump since `last`.
  const Instruction& after(const Instruction& last, uint64_t address) const {
    const Instruction* const next = &last + 1;
    const bool follows = &last != &instructions_.back() && next->address == address;
    return __builtin_expect(follows, true) ? *next : at(address);
  }

 private:
  [[noreturn]] static void refuse_jump(uint64_t address);

  std::vector<Instruction> instructions_;
  uint32_t start_ = 0;  // The address of the first word.
  std::vector<const Instruction*> by_word_;
};

}  // namespace opkiln::interpreter
