// Fibers for x86-64: the context switch, and stacks with a guard page.
#include "tests/mock_device/executor/fiber.h"

#include <sys/mman.h>

#include <new>

namespace opkiln::mock {
namespace {

constexpr size_t kPageBytes = 4096, kStaggerBytes = 7 * 64;
constexpr int kSavedRegisters = 6;

}  // namespace

// Saves the registers that a callee must preserve on this stack, and restores those on the other.
__attribute__((naked, noinline)) void switch_context(Context* /*own*/, Context /*next*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
      "mov %rsp, (%rdi); mov %rsi, %rsp\n"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
      "ret");
}

Fiber::Fiber(size_t index) {
  void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, kPageBytes, PROT_NONE);
  stack_ = static_cast<char*>(memory);
  top_ = stack_ + kStackBytes - index * kStaggerBytes % kPageBytes;
}

Fiber::~Fiber() { munmap(stack_, kStackBytes); }

Context Fiber::start(void (*entry)()) {
  void** top = reinterpret_cast<void**>(top_);
  top[-1] = nullptr;  // Where `entry` would find its return address, which aligns its frame.
  top[-2] = reinterpret_cast<void*>(entry);
  return top - 2 - kSavedRegisters;
}

}  // namespace opkiln::mock
