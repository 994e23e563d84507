// Bit packing for quantized codes. One thread packs or unpacks a packet of eight codes of kBits
// bits, which is kBits bytes of a little-endian stream.
#pragma once

#include "kernels/rows/span.h"

namespace opkiln {

constexpr uint32_t kCodesInPacket = 8;
using Codes = Vector<uint32_t, kCodesInPacket>;
using CodesAt = rows::Packet<kCodesInPacket>;

template <uint32_t kBytes>
using Words = Vector<uint32_t, (kBytes + 3) / 4>;

// Packs code i at the place i ^ kSwap in the stream. Each code must fit in kBits.
template <uint32_t kBits, uint32_t kSwap = 0>
OPKILN_DEVICE Words<kBits> pack(const Codes& codes) {
  Words<kBits> words{};
#pragma unroll
  for (uint32_t i = 0; i < kCodesInPacket; ++i) {
    const uint32_t word = (i ^ kSwap) * kBits / 32, shift = (i ^ kSwap) * kBits % 32;
    // A shift and an add are one instruction.
    words.elements[word] += codes.elements[i] << shift;
    if (shift + kBits > 32) words.elements[word + 1] += codes.elements[i] >> (32 - shift);
  }
  return words;
}

template <uint32_t kBits, uint32_t kSwap = 0>
OPKILN_DEVICE Codes unpack(const Words<kBits>& words) {
  Codes codes;
#pragma unroll
  for (uint32_t i = 0; i < kCodesInPacket; ++i) {
    const uint32_t word = (i ^ kSwap) * kBits / 32, shift = (i ^ kSwap) * kBits % 32;
    uint32_t code = words.elements[word] >> shift;
    if (shift + kBits > 32) code |= words.elements[word + 1] << (32 - shift);
    codes.elements[i] = code & ((1u << kBits) - 1);
  }
  return codes;
}

// Moves kBytes in accesses of kPiece bytes. The address must be aligned to kPiece.
template <uint32_t kBytes, uint32_t kPiece>
class Bytes {
 public:
  static OPKILN_DEVICE Words<kBytes> read(const uint8_t* address) {
    Pieces pieces{};
#pragma unroll
    for (uint32_t i = 0; i < kBytes / kPiece; ++i) {
      pieces.elements[i] = load(reinterpret_cast<const Piece*>(address) + i);
    }
    return bit_cast<Words<kBytes>>(pieces);
  }

  static OPKILN_DEVICE void write(uint8_t* address, const Words<kBytes>& words) {
    const auto pieces = bit_cast<Pieces>(words);
#pragma unroll
    for (uint32_t i = 0; i < kBytes / kPiece; ++i) {
      store(reinterpret_cast<Piece*>(address) + i, pieces.elements[i]);
    }
  }

 private:
  using Piece = typename detail::Word<kPiece>::Type;
  using Pieces = Vector<Piece, sizeof(Words<kBytes>) / kPiece>;
};

// Reads `count` bytes, and leaves the rest zero. kIsAligned promises that all kBytes are there, and
// aligned.
template <uint32_t kBytes, uint32_t kPiece, bool kIsAligned>
OPKILN_DEVICE Words<kBytes> read_bytes(const uint8_t* address, uint32_t count = kBytes) {
  if (kIsAligned || (count == kBytes && reinterpret_cast<uintptr_t>(address) % kPiece == 0)) {
    return Bytes<kBytes, kPiece>::read(address);
  } else {
    Words<kBytes> words{};
#pragma unroll
    for (uint32_t i = 0; i < kBytes; ++i) {
      if (i < count) words.elements[i / 4] |= uint32_t{load(address + i)} << (i % 4 * 8);
    }
    return words;
  }
}

template <uint32_t kBytes, uint32_t kPiece, bool kIsAligned>
OPKILN_DEVICE void write_bytes(uint8_t* address, const Words<kBytes>& words,
                               uint32_t count = kBytes) {
  if (kIsAligned || (count == kBytes && reinterpret_cast<uintptr_t>(address) % kPiece == 0)) {
    Bytes<kBytes, kPiece>::write(address, words);
  } else {
#pragma unroll
    for (uint32_t i = 0; i < kBytes; ++i) {
      const auto byte = static_cast<uint8_t>(words.elements[i / 4] >> (i % 4 * 8));
      if (i < count) store(address + i, byte);
    }
  }
}

}  // namespace opkiln
