// A fiber is a stack on which one lane runs until it must wait for the others.
//
// The switch is written here because swapcontext() makes a system call each time, and a model's
// step has tens of millions of switches.
#pragma once

#include <cstddef>

namespace opkiln::mock {

// Where a stack left off.
using Context = void*;

// Continues `next`, and returns when someone continues `own`.
void switch_context(Context* own, Context next);

class Fiber {
 public:
  // `index` staggers the stacks. If all began at the same place in a page, they would compete for
  // the same cache sets.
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
