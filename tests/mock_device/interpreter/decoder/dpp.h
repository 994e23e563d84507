// Data-parallel primitives (DPP): an arithmetic instruction takes its first source from another
// lane of the same row of 16.
#pragma once

#include "tests/mock_device/interpreter/decoder/alu.h"
#include "tests/mock_device/interpreter/decoder/syntax.h"

namespace opkiln::interpreter {

class Dpp {
 public:
  // Takes the modifiers of DPP from `syntax`.
  Dpp(const Alu& alu, Syntax& syntax);

  void operator()(Wave& wave) const;

 private:
  Alu alu_;
  uint8_t sources_[kMaxLanes];
  uint64_t has_source_ = 0;  // A shift leaves some lanes without one.
  uint64_t enabled_ = 0;     // The lanes that `row_mask` and `bank_mask` allow to write.
  // With `bound_ctrl`, a lane whose source is missing or inactive reads zero. Without it, the lane
  // writes nothing.
  bool reads_zero_;
};

}  // namespace opkiln::interpreter
