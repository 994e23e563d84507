// A row group's walk along a row that is too long for its registers, as a vocabulary is.
//
// Vocabularies have odd sizes, such as GPT-2's 50,257, so most rows start inside a cache line. The
// walk takes vectors from the first whole line on, and the few columns at either end one at a time.
#pragma once

#include "kernels/portable/shared_memory.h"
#include "kernels/rows/row_group.h"
#include "kernels/rows/span.h"

namespace opkiln {

// A vector as words, since compilers would unpack 16-bit values at once, and so wait for each load.
using Words = Vector<uint32_t, 4>;

// Where a walk gets each of a thread's vectors, which it numbers. This one goes to memory.
struct FromMemory {
  OPKILN_DEVICE Words fetch(uint32_t /*number*/, const void* address) const {
    return load<4>(static_cast<const uint32_t*>(address));
  }

  OPKILN_DEVICE void note(uint32_t /*number*/, const Words&) const {}
};

// Keeps each thread's first kVectors in shared memory, from one walk for a second along the same
// columns. No thread reads another's, so it needs no barrier.
template <uint32_t kThreads, uint32_t kVectors>
struct Stash {
  struct Filling : FromMemory {
    Stash& stash;

    OPKILN_DEVICE void note(uint32_t number, const Words& words) const {
      if (number < kVectors) store_shared(stash.slot(number), words);
    }
  };

  struct Draining : FromMemory {
    Stash& stash;

    OPKILN_DEVICE Words fetch(uint32_t number, const void* address) const {
      if (number < kVectors) return load_shared<4>(stash.slot(number));
      return FromMemory::fetch(number, address);
    }
  };

  OPKILN_DEVICE uint32_t* slot(uint32_t number) { return words[number][thread_index()]; }

  alignas(kWidestAccess) uint32_t words[kVectors][kThreads][4];
};

template <typename T, bool kSplitsRows>
class LongRow : public rows::RowGroup {
 public:
  using Element = T;
  static constexpr uint32_t kWidth = kWidestAccess / sizeof(T);

  OPKILN_DEVICE explicit LongRow(const rows::Grid& grid) : RowGroup(grid, kSplitsRows) {}

  OPKILN_DEVICE T* of(const rows::Operand& operand) const {
    return static_cast<T*>(address_of(operand, index()));
  }

  OPKILN_DEVICE rows::AnySpan in_any_dtype(const rows::Operand& operand) const {
    return {address_of(operand, index()), operand.dtype};
  }

  // Calls `visit(column, values)` with each of the thread's packets of `from`, in fp32. A packet
  // of `to` can be stored at that column. The two may be one row.
  template <uint32_t kVectorsInFlight, typename Supply, typename Visit>
  OPKILN_DEVICE void walk(const rows::Operand& from, const rows::Operand& to, Supply supply,
                          Visit visit) const {
    const T *source = of(from), *destination = of(to);
    const auto start = static_cast<uint32_t>(start_), size = static_cast<uint32_t>(columns());
    // The order of a sum follows from where the lines fall. A GPU's allocator starts a tensor on a
    // line, but the host's may start it halfway along one, and that must not change the bits.
    const uint32_t skew = offset_in<kLine>(static_cast<const T*>(to.address)) & (kLine / 2);
    const uint32_t to_line = (kLine + skew - offset_in<kLine>(destination + start)) % kLine;
    const bool are_alike = offset_in<kWidth>(source) == offset_in<kWidth>(destination);
    const uint32_t head = are_alike && to_line < size ? to_line : size;
    const uint32_t vectors = (size - head) / kWidth;

    // Each vector's place is refilled as soon as it is taken, so loads are always in flight.
    const auto vector_at = [&](uint32_t number) { return lane_ + number * grid_.lanes; };
    const auto column_at = [&](uint32_t number) {
      return start + head + vector_at(number) * kWidth;
    };
    Words in_flight[kVectorsInFlight] = {};
    const auto fetch = [&](uint32_t place, uint32_t number) {
      if (vector_at(number) < vectors)
        in_flight[place] = supply.fetch(number, source + column_at(number));
    };
#pragma unroll
    for (uint32_t place = 0; place < kVectorsInFlight; ++place) fetch(place, place);
#pragma unroll 1
    for (uint32_t done = 0; vector_at(done) < vectors; done += kVectorsInFlight) {
#pragma unroll
      for (uint32_t place = 0; place < kVectorsInFlight; ++place) {
        const uint32_t number = done + place;
        if (vector_at(number) >= vectors) break;
        supply.note(number, in_flight[place]);
        const auto values = widen(bit_cast<Vector<T, kWidth>>(in_flight[place]));
        fetch(place, number + kVectorsInFlight);
        visit(column_at(number), values);
      }
    }

#pragma unroll 1
    for (uint32_t i = lane_; i < size - vectors * kWidth; i += grid_.lanes) {
      const uint32_t column = start + (i < head ? i : i + vectors * kWidth);
      visit(column, widen(load<1>(source + column)));
    }
  }

 private:
  static constexpr uint32_t kLine = 128 / sizeof(T);

  // The elements between an address and the boundary of kElements before it.
  template <uint32_t kElements>
  static OPKILN_DEVICE uint32_t offset_in(const T* address) {
    return reinterpret_cast<uintptr_t>(address) / sizeof(T) % kElements;
  }
};

}  // namespace opkiln
