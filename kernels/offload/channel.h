// One thread's way of handing reads and writes to the kernel.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <memory>

namespace opkiln::offload {

struct Call {
  bool writes;
  int descriptor;
  iovec memory;
  uint64_t offset;
};

struct Completion {
  uint32_t slot;
  int64_t result;  // How many bytes moved, or minus the errno.
};

class Channel {
 public:
  virtual ~Channel() = default;

  // Each slot below this holds one call at a time.
  virtual uint32_t depth() const = 0;
  virtual void start(uint32_t slot, const Call& call) = 0;
  // Waits for any call that has been started.
  virtual Completion next() = 0;
};

// pread and pwrite, at a depth of one.
std::unique_ptr<Channel> open_blocking_channel();

// io_uring. Returns null and sets errno where the kernel lacks it or forbids it.
std::unique_ptr<Channel> open_ring_channel(uint32_t depth);

}  // namespace opkiln::offload
