// Where launches go: a GPU's stream, the CPU's threads, or a backlog that the CPU runs later.
#pragma once

#include <algorithm>

#include "kernels/runtime/backlog.h"
#include "kernels/runtime/cpu.h"
#include "kernels/runtime/driver.h"

namespace opkiln {

class Queue {
 public:
  static Queue of_stream(Stream stream) { return {stream, 0}; }
  static Queue of_cpu(uint32_t threads) { return {nullptr, std::max(threads, 1u)}; }
  static Queue of_backlog(cpu::Backlog& backlog) { return {nullptr, 1, &backlog}; }

  bool is_cpu() const { return cpu_threads_ != 0; }

  Queue with_threads_up_to(uint64_t limit) const {
    return cpu_threads_ > 1 ? of_cpu(std::min<uint64_t>(cpu_threads_, limit)) : *this;
  }

  // On the CPU's threads, this returns when the work is done.
  Status launch(const Kernel& kernel, uint32_t blocks, uint32_t threads,
                std::span<const std::byte> arguments) const {
    if (is_cpu() != (kernel.driver == nullptr)) return {"a kernel", "not of this queue's device"};
    if (!is_cpu()) return kernel.driver->launch(kernel, stream_, blocks, threads, arguments);
    if (backlog_ != nullptr) {
      backlog_->add(kernel, blocks, arguments);
    } else {
      cpu::launch(kernel, cpu_threads_, blocks, arguments.data());
    }
    return {};
  }

 private:
  Queue(Stream stream, uint32_t cpu_threads, cpu::Backlog* backlog = nullptr)
      : stream_(stream), cpu_threads_(cpu_threads), backlog_(backlog) {}

  Stream stream_;
  uint32_t cpu_threads_;
  cpu::Backlog* backlog_;
};

}  // namespace opkiln
