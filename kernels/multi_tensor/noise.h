// Counter-based random bits for stochastic rounding. They are a hash of the seed, the step, the
// parameter and the element's index, so there is no generator to save and every rank draws the
// same.
#pragma once

#include "kernels/multi_tensor/table.h"
#include "kernels/portable/hash.h"

namespace opkiln::multi_tensor {

class Noise {
 public:
  OPKILN_DEVICE Noise(uint64_t seed, float step_number, Origin origin) {
    const uint32_t step = bit_cast<uint32_t>(step_number);
    inner_key_ = mix(static_cast<uint32_t>(seed) + kGolden * origin.parameter, step + kGolden);
    offset_ = mix(inner_key_ + step, static_cast<uint32_t>(seed >> 32)) + origin.first_index;
  }

  // One hash serves all of an element's operands. Philox would cost more than the update.
  OPKILN_DEVICE uint32_t of_element(uint32_t index) const {
    return mix(index + offset_, inner_key_);
  }

  // Derives 16 bits for each operand from an element's hash. An odd multiple of a uniform word is
  // uniform too, and its top half depends on all of the word.
  static OPKILN_DEVICE uint32_t for_operand(uint32_t hash, uint32_t operand) {
    for (uint32_t power = 0; power < operand; ++power) hash *= kGolden;
    return hash >> 16;
  }

 private:
  uint32_t inner_key_;
  uint32_t offset_;
};

}  // namespace opkiln::multi_tensor
