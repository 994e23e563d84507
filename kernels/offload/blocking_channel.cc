// The Channel for systems without io_uring: one pread or pwrite at a time.
#include <unistd.h>

#include <cerrno>

#include "kernels/offload/channel.h"

namespace opkiln::offload {
namespace {

class BlockingChannel : public Channel {
 public:
  uint32_t depth() const override { return 1; }

  void start(uint32_t /*slot*/, const Call& call) override {
    const auto [address, bytes] = call.memory;
    const ssize_t moved = call.writes ? pwrite(call.descriptor, address, bytes, call.offset)
                                      : pread(call.descriptor, address, bytes, call.offset);
    result_ = moved < 0 ? -errno : moved;
  }

  Completion next() override { return {0, result_}; }

 private:
  int64_t result_ = 0;
};

}  // namespace

std::unique_ptr<Channel> open_blocking_channel() { return std::make_unique<BlockingChannel>(); }

}  // namespace opkiln::offload
