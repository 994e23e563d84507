// A channel is how one worker thread hands reads and writes to the operating system.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <memory>

namespace opkiln::offload {

// One read or write.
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

  // The queue depth. Each slot below this number holds one call at a time.
  virtual uint32_t depth() const = 0;
  virtual void start(uint32_t slot, const Call& call) = 0;
  // Waits until any one of the started calls completes.
  virtual Completion next() = 0;
};

// Opens a channel that uses pread and pwrite, at a depth of one.
std::unique_ptr<Channel> open_blocking_channel();

// Opens a channel on io_uring. Returns null and sets errno where Linux lacks it or forbids it.
std::unique_ptr<Channel> open_ring_channel(uint32_t depth);

}  // namespace opkiln::offload
