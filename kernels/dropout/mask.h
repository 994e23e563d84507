// Dropout's mask. It is a hash of a key and a position, so it is never stored, and a backward pass
// draws it again.
#pragma once

#include "kernels/dropout/randomness.h"
#include "kernels/portable/hash.h"
#include "kernels/portable/vector.h"

namespace opkiln {

// One of the 2^32 masks that a key gives. Each has 2^32 positions.
class DropoutMask {
 public:
  DropoutMask() = default;
  OPKILN_DEVICE DropoutMask(const Randomness& randomness, uint32_t index)
      : threshold_(randomness.threshold) {
    const auto key = randomness.key == nullptr ? Vector<uint32_t, 2>{} : load<2>(randomness.key);
    // mix() is one to one, so no two masks have the same inner key, or the same sequence.
    inner_key_ = mix(index + key.elements[0], key.elements[1]);
    offset_ = mix(inner_key_ + key.elements[1], key.elements[0]);
  }

  // An element's hash takes two multiplications, where Philox takes ten.
  OPKILN_DEVICE bool drops(uint32_t position) const {
    return mix(position + offset_, inner_key_) < threshold_;
  }

 private:
  uint32_t threshold_, inner_key_, offset_;
};

}  // namespace opkiln
