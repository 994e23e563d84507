// What the models of instructions may know of the block that is running, and keep for it.
#pragma once

#include <memory>
#include <span>
#include <vector>

namespace opkiln::mock {

// Drops the last block's shared memory and states.
void begin_block();

// Returns the variable in shared memory that holds this byte, or nothing.
std::span<char> shared_variable_at(const void* pointer);

bool is_in_arguments(const void* pointer);

class BlockState {
 public:
  virtual ~BlockState() = default;

  // Fails if the block has ended with work under way.
  virtual void check_at_end() const {}
};

inline std::vector<std::unique_ptr<BlockState>> block_states;

// Returns the block's one State. It is made at first use, so other kernels do not pay for it.
template <typename State>
State& of_block() {
  static State* current = nullptr;
  struct Current final : State {
    Current() { current = this; }
    ~Current() override { current = nullptr; }
  };
  if (current == nullptr) block_states.push_back(std::make_unique<Current>());
  return *current;
}

}  // namespace opkiln::mock
