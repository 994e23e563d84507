// Finds the CPU kernels of an instruction set, and runs their blocks on the thread pool.
#include "kernels/runtime/cpu.h"

#include <dlfcn.h>
#include <xmmintrin.h>

#include <string>
#include <string_view>

#include "kernels/runtime/thread_pool.h"

namespace opkiln::cpu {
namespace {

// Turns off flush-to-zero while it lives. torch.set_flush_denormal() sets that mode only in its
// caller's thread, and some libraries set it on loading. Left alone, it would make results depend
// on which thread takes which block.
class IeeeArithmetic {
 public:
  IeeeArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~IeeeArithmetic() { _mm_setcsr(previous_); }

 private:
  const unsigned previous_ = _mm_getcsr();
};

void* own_library() {
  const char* path = library_holding(reinterpret_cast<const void*>(&own_library));
  return dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
}

}  // namespace

bool supports(const char* instruction_set) {
  const std::string_view name = instruction_set;
  __builtin_cpu_init();
  if (name == "avx512") return __builtin_cpu_supports("x86-64-v4");
  if (name == "avx2") return __builtin_cpu_supports("x86-64-v3");
  return name == "baseline";
}

Status find_kernel(const char* instruction_set, const char* name, Kernel* kernel) {
  if (!supports(instruction_set)) return {"this CPU", "does not have that instruction set"};
  static void* const library = own_library();
  const std::string symbol = std::string("opkiln_") + instruction_set + "_" + name;
  *kernel = {nullptr, 0, dlsym(library, symbol.c_str())};
  return kernel->handle != nullptr ? Status{} : Status{"libopkiln", "has no such CPU kernel"};
}

void run_blocks(const Kernel& kernel, uint32_t begin, uint32_t end, const void* arguments) {
  const auto run_block = reinterpret_cast<void (*)(const void*, uint32_t)>(kernel.handle);
  const IeeeArithmetic arithmetic;
  for (uint32_t block = begin; block < end; ++block) run_block(arguments, block);
}

void launch(const Kernel& kernel, uint32_t threads, uint32_t blocks, const void* arguments) {
  parallel_for(threads, blocks,
               [&](uint32_t begin, uint32_t end) { run_blocks(kernel, begin, end, arguments); });
}

}  // namespace opkiln::cpu
