// The Channel on io_uring, through its two system calls, using nothing newer than Linux 5.4. It
// does not use liburing, which conda-forge has only as a shared library that users would have to
// install.
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/offload/channel.h"

namespace opkiln::offload {
namespace {

// Small calls share a system call. A large one is submitted at once, so that the drive is at work
// while the next is prepared.
constexpr uint64_t kBatchBytes = 256 << 10;

class RingChannel : public Channel {
 public:
  explicit RingChannel(uint32_t depth) : vectors_(depth) {}

  ~RingChannel() override {
    const int previous_error = errno;
    for (const auto mapping : {rings_, entries_}) {
      if (!mapping.empty()) munmap(mapping.data(), mapping.size());
    }
    if (descriptor_ >= 0) close(descriptor_);
    errno = previous_error;
  }

  bool open() {
    descriptor_ = syscall(__NR_io_uring_setup, depth(), &layout_);
    if (descriptor_ < 0) return false;
    if ((layout_.features & IORING_FEAT_SINGLE_MMAP) == 0) return errno = ENOSYS, false;
    const size_t ring_bytes =
        std::max(layout_.sq_off.array + layout_.sq_entries * sizeof(uint32_t),
                 layout_.cq_off.cqes + layout_.cq_entries * sizeof(io_uring_cqe));
    if (!map(rings_, ring_bytes, IORING_OFF_SQ_RING)) return false;
    if (!map(entries_, layout_.sq_entries * sizeof(io_uring_sqe), IORING_OFF_SQES)) return false;
    std::iota(at<uint32_t>(layout_.sq_off.array),
              at<uint32_t>(layout_.sq_off.array) + layout_.sq_entries, 0);
    return enter(/*completions=*/0) == 0;  // A sandbox may allow one call and not the other.
  }

  uint32_t depth() const override { return vectors_.size(); }

  void start(uint32_t slot, const Call& call) override {
    vectors_[slot] = call.memory;
    io_uring_sqe& queued = entry(tail_) = {};
    queued.opcode = call.writes ? IORING_OP_WRITEV : IORING_OP_READV;
    queued.fd = call.descriptor;
    queued.off = call.offset;
    queued.addr = reinterpret_cast<uintptr_t>(&vectors_[slot]);
    queued.len = 1;
    queued.user_data = slot;
    counter(layout_.sq_off.tail).store(++tail_, std::memory_order_release);
    batched_bytes_ += call.memory.iov_len;
    if (batched_bytes_ >= kBatchBytes) enter(/*completions=*/0);  // `next` sees to a failure.
  }

  Completion next() override {
    const auto head = counter(layout_.cq_off.head), tail = counter(layout_.cq_off.tail);
    while (head.load(std::memory_order_relaxed) == tail.load(std::memory_order_acquire)) {
      const int error = enter(/*completions=*/1);
      if (error == 0 || error == EINTR) continue;
      if (unsubmitted() > 0) return withdraw_newest(error);
      // Linux may still write to the buffers of calls that it has taken, so they must be waited
      // for.
      usleep(1000);
    }
    const uint32_t index = head.load(std::memory_order_relaxed);
    const io_uring_cqe done = at<io_uring_cqe>(layout_.cq_off.cqes)[index % layout_.cq_entries];
    head.store(index + 1, std::memory_order_release);
    return {static_cast<uint32_t>(done.user_data), done.res};
  }

 private:
  bool map(std::span<std::byte>& mapping, size_t bytes, off_t offset) const {
    void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, offset);
    if (address != MAP_FAILED) mapping = {static_cast<std::byte*>(address), bytes};
    return address != MAP_FAILED;
  }

  template <typename T>
  T* at(uint32_t offset) const {
    return reinterpret_cast<T*>(&rings_[offset]);
  }
  std::atomic_ref<uint32_t> counter(uint32_t offset) const {
    return std::atomic_ref(*at<uint32_t>(offset));
  }
  io_uring_sqe& entry(uint32_t index) const {
    return reinterpret_cast<io_uring_sqe*>(entries_.data())[index % layout_.sq_entries];
  }

  uint32_t unsubmitted() const {
    return tail_ - counter(layout_.sq_off.head).load(std::memory_order_acquire);
  }

  // Submits what is queued, and waits. Returns an errno.
  int enter(uint32_t completions) {
    batched_bytes_ = 0;
    const uint32_t flags = completions > 0 ? IORING_ENTER_GETEVENTS : 0;
    const long result =
        syscall(__NR_io_uring_enter, descriptor_, unsubmitted(), completions, flags, nullptr, 0);
    return result < 0 ? errno : 0;
  }

  Completion withdraw_newest(int error) {
    counter(layout_.sq_off.tail).store(--tail_, std::memory_order_release);
    return {static_cast<uint32_t>(entry(tail_).user_data), -error};
  }

  std::vector<iovec> vectors_;
  int descriptor_ = -1;
  io_uring_params layout_ = {};
  std::span<std::byte> rings_, entries_;
  uint32_t tail_ = 0;
  uint64_t batched_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Channel> open_ring_channel(uint32_t depth) {
  auto ring = std::make_unique<RingChannel>(depth);
  return ring->open() ? std::move(ring) : nullptr;
}

}  // namespace opkiln::offload
