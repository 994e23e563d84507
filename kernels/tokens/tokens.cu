// Gathers or scatters whole tokens of any dtype, for random layerwise token dropping (random-LTD).
//
//   gather   chosen[b][i] = all[b][positions[b][i]]
//   scatter  all[b][positions[b][i]] = chosen[b][i]
//
// A row group (kernels/rows/row_group.h) takes one segment of one chosen token, and copies its
// bytes with the widest access that their alignment allows.
#include "kernels/rows/row.h"
#include "kernels/tokens/arguments.h"

namespace opkiln {

class TokenGroup : public rows::RowGroup {
 public:
  OPKILN_DEVICE explicit TokenGroup(const rows::Grid& grid)
      : RowGroup(grid, /*splits_rows=*/true) {}

  // Copies the group's segment, kBytes a thread at a time. With a null source, it writes zeros.
  template <uint32_t kBytes>
  OPKILN_DEVICE void copy(uint8_t* destination, const uint8_t* source) const {
    const uint64_t end = start_ + columns();
    for (uint64_t at = start_ + lane_ * kBytes; at < end; at += grid_.lanes * kBytes) {
      store(destination + at, source ? load<kBytes>(source + at) : Vector<uint8_t, kBytes>{});
    }
  }
};

// A position that is out of range, as every negative one is, gathers zeros and scatters nothing.
OPKILN_DEVICE void move_tokens(const TokenGroup& group, const TokenMove& op) {
  if (!group.exists()) return;
  const uint32_t sequence = group.index() / op.chosen_length;
  const auto token = [&](const Sequences& in, uint32_t position) {
    return in.address + sequence * in.batch_stride + position * in.token_stride;
  };
  const uint32_t position = load(op.positions + group.index());
  uint8_t* in_all = position < op.length ? token(op.all, position) : nullptr;
  uint8_t* in_chosen = token(op.chosen, group.index() % op.chosen_length);
  uint8_t* destination = op.scatters ? in_all : in_chosen;
  const uint8_t* source = op.scatters ? in_chosen : in_all;
  if (destination == nullptr) return;

  const uint64_t low_bits =
      reinterpret_cast<uintptr_t>(in_all) | reinterpret_cast<uintptr_t>(in_chosen) | op.grid.width;
  if (low_bits % kWidestAccess == 0) return group.copy<kWidestAccess>(destination, source);
  if (low_bits % 2 == 0) return group.copy<2>(destination, source);
  group.copy<1>(destination, source);
}

OPKILN_ROW_KERNEL(move_tokens_streamed, rows::kStreamedThreads, rows::kStreamedColumns,
                  /*splits=*/true, TokenMove, move_tokens, TokenGroup)

}  // namespace opkiln
