// The memory that the ranks share. It starts as zeros.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace opkiln::all_reduce {

// A large tensor is cut into stripes, each of which one thread of every rank sums by itself.
inline constexpr uint32_t kMaxStripes = 16;
// Long enough for the prefetchers to hide another core's latency, and short enough to stay cached.
inline constexpr size_t kBufferBytes = 512 << 10;

// What a rank was called with.
struct Announcement {
  uint64_t count;
  uint32_t dtype, threads;
};

// What one rank writes for one stripe. It fills the buffers in turn, one before each barrier, so
// the others have read one by the time that it is filled again.
struct Mailbox {
  // Prefetchers take cache lines in pairs.
  alignas(128) std::atomic<uint32_t> arrivals;  // At barriers. Also a futex.
  std::atomic<int> core;                        // On which it last arrived.
  Announcement announcements[2];
  alignas(128) std::atomic<uint32_t> sleepers;  // On that futex.
  std::atomic<bool> has_given_up;               // Only stripe 0's is used.
  alignas(4096) std::byte buffers[2][kBufferBytes];
};

struct Segment {
  Mailbox* mailboxes;
  int descriptor;  // Of its file, in which each rank locks the byte of its number while it lives.
  uint32_t rank, ranks;
  bool has_core_each;  // If so, a rank that waits may spin.

  static constexpr size_t bytes_for(uint32_t ranks) {
    return sizeof(Mailbox) * kMaxStripes * ranks;
  }

  Mailbox& mailbox(uint32_t stripe, uint32_t of_rank) const {
    return mailboxes[stripe * ranks + of_rank];
  }
};

}  // namespace opkiln::all_reduce
