// Column sums, for the gradients of weights and biases: output[c][j] is the sum of input[i][j] over
// the rows i of chunk c.
//
// A block takes 32 columns of one chunk. Four lanes lie across those columns with eight each, and
// the block's 128 such sets stride down the rows. Warp shuffles and then shared memory (LDS)
// combine their sums. The order is fixed and there are no atomics, so results are bitwise
// deterministic.
#include "kernels/column_sums/arguments.h"
#include "kernels/rows/row.h"

namespace opkiln {
namespace {

// Four lanes side by side read whole memory sectors of a row, which keeps the loads coalesced.
constexpr uint32_t kThreads = 512, kAcross = 4, kDown = kThreads / kAcross, kWidth = 8;
using Totals = rows::Floats<kWidth>;

template <typename T>
OPKILN_DEVICE Totals add_rows(const rows::Operand& input, rows::Packet<kWidth> at, uint64_t first,
                              uint64_t end) {
  const auto row = [&](uint64_t index) { return static_cast<T*>(address_of(input, index)); };
  Totals totals{};
  // A load behind a branch is waited for before the next is issued. This loop has no branch, so a
  // thread has 128 bytes in flight.
  if (input.row_stride % kWidestAccess == 0 && rows::is_one_access(row(0) + at.column, at)) {
    using Words = Vector<uint32_t, kWidth * sizeof(T) / 4>;
    constexpr uint32_t kInFlight = 128 / sizeof(Words);
    for (; first + (kInFlight - 1) * kDown < end; first += kInFlight * kDown) {
      Words terms[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        terms[i] = rows::Span<T>(row(first + i * kDown)).words(at);
      }
#pragma unroll
      for (const Words& term : terms) {
        totals = Sum{}(totals, widen(bit_cast<Vector<T, kWidth>>(term)));
      }
    }
  }
#pragma unroll 1
  for (; first < end; first += kDown) {
    totals = Sum{}(totals, widen(rows::load_anywhere(row(first), at)));
  }
  return totals;
}

}  // namespace

OPKILN_GEOMETRY(column_sums, columns_in_block, kAcross* kWidth)
OPKILN_KERNEL(column_sums, kThreads, ColumnSums) {
  const auto& [input, output, width, row_count, rows_in_chunk, blocks_in_chunk] = arguments;
  const uint32_t chunk = block_index() / blocks_in_chunk, across = thread_index() % kAcross;
  const uint64_t column = (uint64_t{block_index() % blocks_in_chunk} * kAcross + across) * kWidth;
  const uint64_t rest = column < width ? width - column : 0;
  const rows::Packet<kWidth> at{column, rest < kWidth ? static_cast<uint32_t>(rest) : kWidth, 0};

  const uint64_t start = uint64_t{chunk} * rows_in_chunk, first = start + thread_index() / kAcross;
  const uint64_t end = rest == 0                           ? 0
                       : row_count - start < rows_in_chunk ? row_count
                                                           : start + rows_in_chunk;
  Totals totals = input.dtype == rows::kFloat32   ? add_rows<float>(input, at, first, end)
                  : input.dtype == rows::kFloat16 ? add_rows<Half>(input, at, first, end)
                                                  : add_rows<BFloat16>(input, at, first, end);

  // With few rows, most warps lie below the last one, and have only zeros to combine.
  if (start + wave_index() * (kWaveSize / kAcross) < row_count) {
#pragma unroll
    for (uint32_t mask = kWaveSize / 2; mask >= kAcross; mask /= 2) {
      totals = Sum{}(totals, shuffle_xor(totals, mask));
    }
  }
  struct Partials {
    Totals of_wave[kThreads / kWaveSize][kAcross];
  };
  Partials& partials = shared<Partials>();
  if (lane_index() < kAcross) partials.of_wave[wave_index()][across] = totals;
  block_barrier();
  if (thread_index() >= kAcross) return;
#pragma unroll 4
  for (uint32_t wave = 1; wave < kThreads / kWaveSize; ++wave) {
    totals = Sum{}(totals, partials.of_wave[wave][across]);
  }
  rows::AnySpan(address_of(output, chunk), output.dtype).write(at, totals);
}

}  // namespace opkiln
