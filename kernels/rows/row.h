// The framework for row kernels: elementwise maps and reductions along the rows of a matrix.
//
// A row group (row_group.h) takes one row, or one segment of it. The group's threads take turns
// along the row, a packet each, so that their accesses are coalesced. A packet is a vector of
// contiguous columns, and its type is `Row::At`.
//
// An op is one function template of a `Row`, which is a thread's share of the row. It is compiled
// for two classes with one interface: Resident, which keeps the row in registers, and Streamed,
// which takes any length, alignment and dtype. Each has RowGroup's methods, and:
//
//   of(operand)          returns this row of an operand, as a span. `span(at)` loads a packet's
//                        values, and `span.write(at, values)` rounds and stores them.
//   of_weights(operand)  returns a source of fp32 values from a vector that all rows share.
//   keep(source)         returns a source of the same values that is cheap to read in many passes.
//   for_each(visit)      calls `visit(at)` with each of the thread's packets.
//   ColumnTotals         sums packets over all the rows that the group visits.
//
// A source is anything that takes a packet to its values: a span, or a lambda over other sources.
#pragma once

#include "kernels/rows/row_group.h"
#include "kernels/rows/span.h"

namespace opkiln::rows {

// The layout of a resident kernel that reduces along the row: the most threads in a block, and the
// 16-byte vectors that each thread holds of each operand.
template <uint32_t kMaxBlockThreads, uint32_t kVectors>
struct Reducing {
  static constexpr uint32_t kThreads = kMaxBlockThreads, kVectorsPerThread = kVectors;
  static constexpr bool kSplitsRows = false;
};

// The layout of a resident elementwise kernel, in which each thread takes kVectors 16-byte vectors.
// With no reduction, a long row can be split among several row groups.
template <uint32_t kVectors>
struct Mapping {
  static constexpr uint32_t kThreads = 256, kVectorsPerThread = kVectors;
  static constexpr bool kSplitsRows = true;
};

// The fast form of a Row. Every matrix has the dtype T and is aligned to 16 bytes, and the group's
// segment fits in its registers.
template <typename T, typename Layout>
class Resident : public RowGroup {
  static constexpr uint32_t kVectorsPerThread = Layout::kVectorsPerThread;

 public:
  static constexpr bool kIsAligned = true;
  static constexpr uint32_t kWidth = kWidestAccess / sizeof(T);
  using At = Packet<kWidth>;

  OPKILN_DEVICE explicit Resident(const Grid& grid) : RowGroup(grid, Layout::kSplitsRows) {}

  OPKILN_DEVICE Span<T> of(const Operand& operand) const {
    return Span<T>(address_of(operand, index()));
  }

  // Weights and biases may be in fp32 as well as in T.
  OPKILN_DEVICE auto of_weights(const Operand& operand) const {
    return [&operand](At at) {
      if (operand.dtype == kFloat32) return Span<float>(operand.address)(at);
      return widen(Span<T>(operand.address)(at));
    };
  }

  template <typename Visit>
  OPKILN_DEVICE void for_each(Visit visit) const {
    const uint32_t end = static_cast<uint32_t>(columns());
#pragma unroll
    for (uint32_t vector = 0; vector < kVectorsPerThread; ++vector) {
      if (offset_of(vector) >= end) break;
      visit(packet(vector));
    }
  }

  // Loads the source into registers. Bandwidth comes from bytes in flight, so for a span this
  // issues every load and waits for none.
  template <typename Source>
  OPKILN_DEVICE auto keep(const Source& source) const {
    Registers<decltype(source(At{}))> kept{};
    const uint32_t end = static_cast<uint32_t>(columns());
#pragma unroll
    for (uint32_t vector = 0; vector < kVectorsPerThread; ++vector) {
      if (offset_of(vector) < end) kept.set(source, packet(vector));
    }
    return kept;
  }

  class ColumnTotals {
   public:
    OPKILN_DEVICE ColumnTotals(const Resident& row, const Operand& totals)
        : row_(row), totals_(totals) {}

    template <typename Add, typename... Terms>
    OPKILN_DEVICE void update(At at, Add add, const Terms&... terms) {
      vectors_[at.vector] = map(add, vectors_[at.vector], terms...);
    }

    // Stores the sums, in fp32 or in T. Call this once next_row() has taken the group back to its
    // first row.
    OPKILN_DEVICE void finish() const {
      if (totals_.address == nullptr) return;
      void* const address = address_of(totals_, row_.index());
      row_.for_each([&](At at) {
        if (totals_.dtype == kFloat32) return Span<float>(address).write(at, vectors_[at.vector]);
        Span<T>(address).write(at, vectors_[at.vector]);
      });
    }

   private:
    const Resident& row_;
    const Operand& totals_;
    Floats<kWidth> vectors_[kVectorsPerThread] = {};
  };

 private:
  OPKILN_DEVICE uint32_t offset_of(uint32_t vector) const {
    return (lane_ + vector * grid_.lanes) * kWidth;
  }

  OPKILN_DEVICE At packet(uint32_t vector) const {
    return {start_ + offset_of(vector), kWidth, vector};
  }

  // Kept values are stored as 32-bit words, because compilers would otherwise unpack 16-bit values
  // and pack them again.
  template <typename Values>
  struct Registers {
    using Words = Vector<uint32_t, sizeof(Values) / 4>;

    OPKILN_DEVICE void set(const Span<T>& span, At at) { vectors[at.vector] = span.words(at); }

    template <typename Source>
    OPKILN_DEVICE void set(const Source& source, At at) {
      vectors[at.vector] = bit_cast<Words>(source(at));
    }

    // Without opaque(), the compiler would keep one pass's fp32 values for the next, in twice the
    // registers.
    OPKILN_DEVICE Values operator()(At at) const {
      return bit_cast<Values>(opaque(vectors[at.vector]));
    }

    Words vectors[kVectorsPerThread];
  };
};

// The general form of a Row, for any length, alignment and mix of dtypes. It keeps nothing in
// registers: each pass reads the row again, from the cache. An op that may work in place must
// therefore write only in its last pass.
class Streamed : public RowGroup {
 public:
  static constexpr bool kIsAligned = false;
  static constexpr uint32_t kWidth = 8;
  using At = Packet<kWidth>;

  OPKILN_DEVICE explicit Streamed(const Grid& grid) : RowGroup(grid, /*splits_rows=*/true) {}

  OPKILN_DEVICE AnySpan of(const Operand& operand, uint32_t row) const {
    return {address_of(operand, row), operand.dtype};
  }

  OPKILN_DEVICE AnySpan of(const Operand& operand) const { return of(operand, index()); }
  OPKILN_DEVICE AnySpan of_weights(const Operand& operand) const { return of(operand, 0); }

  template <typename Visit>
  OPKILN_DEVICE void for_each(Visit visit) const {
    const uint64_t end = start_ + columns();
#pragma unroll 1
    for (uint64_t column = start_ + lane_ * kWidth; column < end; column += grid_.lanes * kWidth) {
      visit(At{column, end - column < kWidth ? static_cast<uint32_t>(end - column) : kWidth, 0});
    }
  }

  template <typename Source>
  OPKILN_DEVICE Source keep(const Source& source) const {
    return source;
  }

  class ColumnTotals {
   public:
    OPKILN_DEVICE ColumnTotals(const Streamed& row, const Operand& totals)
        : span_(address_of(totals, row.index()), kFloat32), is_wanted_(totals.address != nullptr) {
      if (is_wanted_) row.for_each([&](At at) { span_.write(at, Floats<kWidth>{}); });
    }

    template <typename Add, typename... Terms>
    OPKILN_DEVICE void update(At at, Add add, const Terms&... terms) const {
      if (is_wanted_) span_.write(at, map(add, span_(at), terms...));
    }

    OPKILN_DEVICE void finish() const {}

   private:
    AnySpan span_;
    bool is_wanted_;
  };
};

// Calls `visit` once for each column that the packet has, with the vectors' elements in fp32.
template <typename Visit, uint32_t kWidth, typename... T>
OPKILN_DEVICE void for_each_column(Packet<kWidth> at, Visit visit,
                                   const Vector<T, kWidth>&... vectors) {
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    if (i < at.count) visit(widen(vectors).elements[i]...);
  }
}

// Calls `visit` once for each of the thread's columns, with the sources' elements in fp32.
template <typename Row, typename Visit, typename... Sources>
OPKILN_DEVICE void for_each_element(const Row& row, Visit visit, const Sources&... sources) {
  row.for_each([&](typename Row::At at) { for_each_column(at, visit, sources(at)...); });
}

// Returns a source of the vector `weights`, or of the constant `otherwise` if that is absent.
template <typename Row>
OPKILN_DEVICE auto weights_or(float otherwise, const Row& row, const Operand& weights) {
  return [&row, &weights, otherwise](typename Row::At at) {
    if (weights.address != nullptr) return row.of_weights(weights)(at);
    return map([&](float) { return otherwise; }, Floats<Row::kWidth>{});
  };
}

// Returns `values` in fp32, plus the vector `bias` if that is present.
template <typename Row, typename T>
OPKILN_DEVICE Floats<Row::kWidth> with_bias(const Row& row, const Operand& bias,
                                            typename Row::At at,
                                            const Vector<T, Row::kWidth>& values) {
  if (bias.address == nullptr) return widen(values);
  return Sum{}(widen(values), row.of_weights(bias)(at));
}

}  // namespace opkiln::rows

// Each macro below defines kernels that make a Row and call `function(row, arguments)`. Most ops
// want OPKILN_ROW_KERNELS, which defines <name>_streamed and the resident <name>_float16,
// <name>_bfloat16 and <name>_float32. Its Layout is a Mapping or a Reducing, and its Arguments has
// a field `grid`. python/opkiln/_core/row_kernels.py chooses among the kernels by those suffixes.
#define OPKILN_ROW_KERNEL(name, threads, columns, splits, Arguments, function, ...) \
  OPKILN_GEOMETRY(name, columns_in_thread, columns)                                 \
  OPKILN_GEOMETRY(name, splits_rows, splits)                                        \
  OPKILN_KERNEL(name, threads, Arguments) {                                         \
    __VA_ARGS__ row(arguments.grid);                                                \
    function(row, arguments);                                                       \
  }

// Of its Layout, a streamed kernel takes only whether rows may be split.
#define OPKILN_STREAMED_KERNEL(name, Layout, Arguments, function)                    \
  OPKILN_ROW_KERNEL(name##_streamed, rows::kStreamedThreads, rows::kStreamedColumns, \
                    Layout::kSplitsRows, Arguments, function, rows::Streamed)

#if OPKILN_ON_CPU
#define OPKILN_RESIDENT_KERNEL(...)
#else
#define OPKILN_RESIDENT_KERNEL(name, Layout, Arguments, function, T)                              \
  OPKILN_ROW_KERNEL(name, Layout::kThreads, Layout::kVectorsPerThread* kWidestAccess / sizeof(T), \
                    Layout::kSplitsRows, Arguments, function, rows::Resident<T, Layout>)
#endif

#define OPKILN_16_BIT_ROW_KERNELS(name, Layout, Arguments, function)        \
  OPKILN_STREAMED_KERNEL(name, Layout, Arguments, function)                 \
  OPKILN_RESIDENT_KERNEL(name##_float16, Layout, Arguments, function, Half) \
  OPKILN_RESIDENT_KERNEL(name##_bfloat16, Layout, Arguments, function, BFloat16)

#define OPKILN_ROW_KERNELS(name, Layout, Arguments, function)  \
  OPKILN_16_BIT_ROW_KERNELS(name, Layout, Arguments, function) \
  OPKILN_RESIDENT_KERNEL(name##_float32, Layout, Arguments, function, float)
