// An arithmetic instruction, ready to run: a formula with its operands.
#pragma once

#include "tests/mock_device/interpreter/decoder/formula.h"
#include "tests/mock_device/interpreter/decoder/table.h"

namespace opkiln::interpreter {

struct Alu {
  Formula formula;
  bool is_scalar = false;  // It runs once, whatever EXEC is.
  Operand sources[kMaxSources] = {};
  Operand result = {}, flag = {};
  bool clamps = false;
  bool is_product = false;  // It stands in for a matrix instruction, on a chip that has none.

  // DPP gives the first source's lanes itself, and lets fewer lanes write than EXEC does.
  void evaluate(Wave& wave, Results& results, const u32* first_source = nullptr) const;
  void commit(Wave& wave, const Results& results, uint64_t writers) const;
  void commit(Wave& wave, const Results& results) const { commit(wave, results, wave.exec()); }

  // Runs it with `index` added to the register numbers of a set of `Indexed` operands.
  void run_indexed(Wave& wave, uint32_t operands, uint32_t index) const;

  void operator()(Wave& wave) const {
    if (wave.indexed_operands && !is_scalar) {
      return run_indexed(wave, wave.indexed_operands, wave.scalars[kM0] & 255);
    }
    Results results;
    evaluate(wave, results);
    commit(wave, results);
  }
};

// Returns what runs the instruction soonest. Most take their sources as they are, and asking about
// each source on every execution would take longer than the arithmetic.
Action specialized(const Alu& alu);

// The halves of a packed or a dual-issue instruction, which both read before either writes.
struct AluPair {
  Alu first, second;

  void operator()(Wave& wave) const {
    Results results[2];
    first.evaluate(wave, results[0]);
    second.evaluate(wave, results[1]);
    first.commit(wave, results[0]);
    second.commit(wave, results[1]);
  }
};

}  // namespace opkiln::interpreter
