#include "tests/mock_device/interpreter/decoder/syntax.h"

#include <algorithm>
#include <ranges>

#include "tests/mock_device/interpreter/machine/fault.h"

namespace opkiln::interpreter {

Syntax::Syntax(std::string_view text, const Target& target) : target(target) {
  for (const auto word : std::views::split(text, ' '))
    words_.emplace_back(word.begin(), word.end());
  mnemonic_ = word();
  has_operand_ = !words_.empty();
  for (const std::string_view encoding : {"_dpp", "_e32", "_e64", "_sdwa"}) {
    if (mnemonic_.ends_with(encoding)) mnemonic_.resize(mnemonic_.size() - encoding.size());
  }
  if (mnemonic_.starts_with("v_dual_")) mnemonic_.replace(0, 7, "v_");
}

std::string_view Syntax::word() {
  if (!has_operand_ || words_.empty()) fail("an operand is missing");
  const std::string_view next = words_.front();
  words_.erase(words_.begin());
  has_operand_ = next.ends_with(',');
  return next.substr(0, next.size() - has_operand_);
}

uint32_t Syntax::operands_left() const {
  return has_operand_ +
         std::ranges::count_if(words_, [](auto word) { return word.ends_with(','); });
}

Operand Syntax::operand(Type type) {
  const Operand operand = parse_operand(word(), type);
  used.push_back(operand.registers);
  return operand;
}

Operand Syntax::loaded_operand() {
  const Operand operand = parse_operand(word(), kB32);
  loaded.push_back(operand.registers);
  return operand;
}

Operand Syntax::implicit(Registers registers, Type type) {
  used.push_back(registers);
  return {.type = type, .registers = registers};
}

std::optional<std::string_view> Syntax::modifier(std::string_view name) {
  for (auto word = words_.begin(); word != words_.end(); ++word) {
    if (word->substr(0, word->find_first_of(":(")) != name) continue;
    const std::string_view rest = word->substr(name.size());
    words_.erase(word);
    if (rest.starts_with('(')) return rest.substr(1, rest.size() - 2);
    return rest.substr(!rest.empty());
  }
  return std::nullopt;
}

int64_t Syntax::number(std::string_view name, int64_t fallback) {
  const auto value = modifier(name);
  return value ? parse_integer(*value) : fallback;
}

uint32_t Syntax::bits(std::string_view name, uint32_t fallback) {
  const auto list = modifier(name);
  if (!list) return fallback;
  uint32_t bits = 0;
  for (size_t at = 1; at < list->size(); at += 2) bits |= ((*list)[at] == '1') << at / 2;
  return bits;
}

void Syntax::finish() const {
  if (words_.empty()) return;
  fail(has_operand_ ? "unexpected `" : "unknown modifier `", words_.front(), "`");
}

}  // namespace opkiln::interpreter
