#include "kernels/all_reduce/barrier.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <chrono>
#include <climits>

namespace opkiln::all_reduce {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// A partner that is running comes within the first. Until the second, this thread offers its core
// to any other, as waking from sleep would take longer than a small sum does.
constexpr microseconds kSpinning(20), kYielding(1000);
constexpr timespec kNap = {0, 50'000'000};

// No rank is ever more than one barrier ahead, so this holds when the counters wrap too.
bool has_reached(const Post& post, uint32_t barrier) { return post.arrivals.load() != barrier - 1; }

// The kernel drops a lock when its process ends, however it ends, and no forked child inherits it.
bool is_gone(const Segment& segment, uint32_t rank) {
  if (segment.post(0, rank).has_given_up.load()) return true;
  struct flock lock = {
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1, .l_pid = 0};
  return fcntl(segment.descriptor, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

bool comes_soon(const Post& post, uint32_t barrier, bool may_spin) {
  if (has_reached(post, barrier)) return true;
  // Two that yield to each other stay on one core. One that sleeps is woken on an idle one.
  if (may_spin && post.core.load(std::memory_order_relaxed) == sched_getcpu()) return false;
  const auto start = Clock::now();
  for (auto now = start; now - start < kYielding; now = Clock::now()) {
    if (may_spin && now - start < kSpinning) {
      _mm_pause();
    } else {
      sched_yield();
    }
    if (has_reached(post, barrier)) return true;
  }
  return false;
}

void nap(Post& post, uint32_t barrier) {
  ++post.sleepers;
  syscall(SYS_futex, &post.arrivals, FUTEX_WAIT, barrier - 1, &kNap);
  --post.sleepers;
}

}  // namespace

std::optional<uint32_t> meet(const Segment& segment, uint32_t lane, const Patience& patience) {
  Post& own = segment.post(lane, segment.rank);
  own.core.store(sched_getcpu(), std::memory_order_relaxed);
  const uint32_t barrier = ++own.arrivals;
  if (own.sleepers.load() > 0) syscall(SYS_futex, &own.arrivals, FUTEX_WAKE, INT_MAX);

  for (uint32_t awaited = 0; awaited < segment.ranks; ++awaited) {
    Post& post = segment.post(lane, awaited);
    if (comes_soon(post, barrier, segment.has_core_each)) continue;
    for (nap(post, barrier); !has_reached(post, barrier); nap(post, barrier)) {
      for (uint32_t rank = awaited; rank < segment.ranks; ++rank) {
        // In this order, as a rank may well end right after its last barrier.
        if (is_gone(segment, rank) && !has_reached(segment.post(lane, rank), barrier)) return rank;
      }
      if (patience.lasts != nullptr && !patience.lasts(patience.context)) return segment.rank;
    }
  }
  return std::nullopt;
}

}  // namespace opkiln::all_reduce
