// One instruction's text, from which its decoder takes the operands and modifiers that it knows.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "tests/mock_device/interpreter/decoder/operand.h"
#include "tests/mock_device/interpreter/machine/target.h"

namespace opkiln::interpreter {

class Syntax {
 public:
  Syntax(std::string_view text, const Target& target);

  const Target& target;

  // The name has no suffix for the encoding, and no `dual_`.
  const std::string& mnemonic() const { return mnemonic_; }

  // These take the next operand. Its registers must have been waited for, but for those that a load
  // fills: whether one request may follow another into a register is for Waits to say.
  Operand operand(Type type = kB32);
  Operand loaded_operand();
  std::string_view word();
  bool has_operand() const { return has_operand_; }
  uint32_t operands_left() const;

  // Returns an operand that the text leaves out.
  Operand implicit(Registers registers, Type type = kB32);
  Operand implicit_mask(RegisterNumber first) {
    return implicit({first, target.lanes / 32}, {Type::kFlag, 1});
  }

  // These take a modifier: `name`, `name:value` or `name(value)`.
  std::optional<std::string_view> modifier(std::string_view name);
  int64_t number(std::string_view name, int64_t fallback = 0);
  uint32_t bits(std::string_view name, uint32_t fallback = 0);  // `op_sel:[0,1,1]` is 0b110.
  void ignore_the_rest() { words_.clear(); }

  // Fails if anything has not been taken.
  void finish() const;

  std::vector<Registers> used, loaded;

 private:
  std::string mnemonic_;
  std::vector<std::string_view> words_;
  bool has_operand_ = true;
};

}  // namespace opkiln::interpreter
