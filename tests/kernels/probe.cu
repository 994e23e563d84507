// Exposes each primitive of kernels/portable to portable_test.py, as a kernel in which each thread
// takes one element.
#include "kernels/portable/floats.h"
#include "kernels/portable/math.h"
#include "kernels/portable/reduce.h"
#include "kernels/portable/vector.h"

namespace opkiln {

constexpr uint32_t kThreads = 256;

struct Buffers {
  const void* input;
  void* output;
};

// Writes `function` of each thread's element.
template <typename In, typename Function>
OPKILN_DEVICE void probe(const Buffers& buffers, Function function) {
  using Out = decltype(function(In{}));
  const uint32_t index = block_index() * kThreads + thread_index();
  const Out result = function(load(static_cast<const In*>(buffers.input) + index));
  store(static_cast<Out*>(buffers.output) + index, Vector<Out, 1>{result});
}

#define PROBE(name, In, expression)                        \
  OPKILN_KERNEL(name, kThreads, Buffers) {                 \
    probe<In>(arguments, [](In x) { return expression; }); \
  }

PROBE(widen_float16, Half, widen(x))
PROBE(widen_bfloat16, BFloat16, widen(x))
PROBE(round_to_float16, float, round_to<Half>(x))
PROBE(round_to_bfloat16, float, round_to<BFloat16>(x))
PROBE(square_root, float, opkiln::sqrt(x))
PROBE(exp_minus_one, float, opkiln::expm1(x))
PROBE(power_of_two, float, opkiln::exp2(x))
PROBE(reciprocal, float, quick_reciprocal(x))
PROBE(wave_sum, float, wave_reduce(x, Sum{}))
PROBE(block_sum, float, block_reduce<kThreads>(x, Sum{}))
PROBE(block_sum_twice, float, block_reduce<kThreads>(block_reduce<kThreads>(x, Sum{}) + x, Sum{}))

}  // namespace opkiln
