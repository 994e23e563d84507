// The running block's shared memory.
#include "tests/mock_device/executor/block.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "kernels/portable/vendor/mock_interface.h"

namespace opkiln::mock {
namespace {

// Each variable is its own allocation, so that AddressSanitizer guards both of its ends.
std::map<const void*, std::span<char>> variables;

}  // namespace

void begin_block() {
  block_states.clear();
  for (const auto& [variable, storage] : variables) std::free(storage.data());
  variables.clear();
}

void* shared(const void* variable, size_t bytes, size_t alignment) {
  std::span<char>& storage = variables[variable];
  if (storage.empty()) {
    void* memory = nullptr;
    if (posix_memalign(&memory, std::max(alignment, sizeof(void*)), bytes) != 0) std::abort();
    std::memset(memory, 0xff, bytes);  // NaN in every float format.
    storage = {static_cast<char*>(memory), bytes};
  }
  return storage.data();
}

std::span<char> shared_variable_at(const void* pointer) {
  for (const auto& [variable, storage] : variables) {
    if (uintptr_t(pointer) - uintptr_t(storage.data()) < storage.size()) return storage;
  }
  return {};
}

}  // namespace opkiln::mock
