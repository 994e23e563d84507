// A stack of its own, to run a lane on until it must wait for the others.
//
// swapcontext() makes a system call at each switch, and a model's step has tens of millions.
#pragma once

#include <cstddef>

namespace opkiln::mock {

// Where a stack left off.
using Context = void*;

// Continues `next`, and returns when someone continues `own`.
void switch_context(Context* own, Context next);

class Fiber {
 public:
  // Stacks that all began at the same place in a page would compete for the same lines of cache.
  explicit Fiber(size_t index);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Drops whatever the fiber was running. The result calls `entry`, which must not return.
  Context start(void (*entry)());

 private:
  static constexpr size_t kStackBytes = 256 << 10;

  char* stack_;
  char* top_;
};

}  // namespace opkiln::mock
