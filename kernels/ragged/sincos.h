// The sine and cosine of RoPE's angles, which reach a million radians. The hardware's instructions
// lose a bit with each doubling of the angle, and AMD's take no more than 256 turns.
#pragma once

#include "kernels/portable/math.h"

namespace opkiln::ragged {

struct Turn {
  float cosine, sine;
};

// Up to 2^21 radians, both are within 3e-7, and they have the same bits on every target.
OPKILN_DEVICE Turn turn_by(float angle) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits of the sum.
  constexpr float kRounder = 0x1.8p23f;
  const float shifted = fma(angle, 0x1.45f306p-1f, kRounder), quarters = shifted - kRounder;
  // Cody and Waite's reduction. The two floats hold 49 bits of pi / 2, and fma rounds only once.
  const float x = fma(quarters, 0x1.777a5cp-25f, fma(quarters, -0x1.921fb6p0f, angle));

  // Taylor's series, on little more than [-pi / 4, pi / 4].
  const float square = x * x;
  float odd = 1.0f / 362880, even = 1.0f / 40320;
  odd = fma(fma(fma(odd, square, -1.0f / 5040), square, 1.0f / 120), square, -1.0f / 6);
  even = fma(fma(fma(even, square, -1.0f / 720), square, 1.0f / 24), square, -1.0f / 2);
  const Turn near = {fma(even, square, 1.0f), fma(odd, square * x, x)};

  const uint32_t quadrant = bit_cast<uint32_t>(shifted);
  const Turn turned = quadrant & 1 ? Turn{-near.sine, near.cosine} : near;
  return quadrant & 2 ? Turn{-turned.cosine, -turned.sine} : turned;
}

}  // namespace opkiln::ragged
