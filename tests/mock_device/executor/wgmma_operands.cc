// Matrix descriptors, with the canonical layouts of NVIDIA's PTX manual, and the product itself.
// Nothing here knows how kernels/portable builds a descriptor.
#include "tests/mock_device/executor/wgmma_operands.h"

#include <immintrin.h>

#include <cstring>

#include "tests/mock_device/executor/async_proxy.h"

namespace opkiln::mock::wgmma {
namespace {

struct Descriptor {
  uint32_t start, leading_offset, stride_offset, span;  // All count bytes.

  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3fff) << 4),
        leading_offset((bits >> 16 & 0x3fff) << 4),
        stride_offset((bits >> 32 & 0x3fff) << 4),
        span(256 >> (bits >> 62)) {
    if (span != 64 && span != 128) fail("the mock has only the swizzles of 64 and 128 bytes");
    if (bits & 0x3fffc000'c000c000) fail("a matrix descriptor has a base offset or stray bits");
    if (start % (8 * span) >= span) fail("a matrix does not start where its swizzle does");
  }
};

void widen(bool is_bfloat16, const Chunk* chunks, uint32_t count, float* to) {
  const __m128i zero = _mm_setzero_si128();
  for (uint32_t i = 0; i < count; ++i) {
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(chunks + i));
    _mm256_storeu_ps(to + 8 * i, is_bfloat16 ? _mm256_castsi256_ps(
                                                   _mm256_set_m128i(_mm_unpackhi_epi16(zero, bits),
                                                                    _mm_unpacklo_epi16(zero, bits)))
                                             : _mm256_cvtph_ps(bits));
  }
}

}  // namespace

void Lines::read(Chunk* to) const {
  const auto [start, leading_offset, stride_offset, span] = Descriptor(descriptor);
  const AsyncProxy& proxy = of_block<AsyncProxy>();
  const auto copy = [&](Chunk* chunk, uint32_t offset) {
    std::memcpy(chunk, proxy.published_chunk(swizzled(start + offset, span)), kChunkBytes);
  };
  if (is_mn_major) {
    for (uint32_t i = 0; i < count / 8; ++i) {
      const uint32_t byte = 2 * first + i * kChunkBytes;
      const uint32_t across = byte / span * leading_offset + byte % span;
      for (uint32_t k = 0; k < kDepth; ++k) {
        copy(to + k * (count / 8) + i, across + k / 8 * stride_offset + k % 8 * span);
      }
    }
  } else {
    for (uint32_t line = first; line < first + count; ++line) {
      const uint32_t offset = line / 8 * stride_offset + line % 8 * span;
      copy(to++, offset);
      copy(to++, offset + kChunkBytes);
    }
  }
}

// The vectors run down the rows, so B is read one element at a time and needs no transposing.
void multiply_add(bool is_bfloat16, Operand a, Operand b, std::span<Column> sums) {
  float left[kDepth][kRows], right[kDepth * kMostColumns];
  widen(is_bfloat16, a.chunks, kRows * kDepth / 8, &left[0][0]);
  widen(is_bfloat16, b.chunks, sums.size() * kDepth / 8, right);
  for (uint32_t k = 0; !a.is_mn_major && k < kDepth; ++k) {
    for (uint32_t m = 0; m < k; ++m) std::swap(left[k][m], left[m][k]);
  }

  constexpr uint32_t kAtOnce = 4;  // With two vectors for each, eight sums hide an FMA's latency.
  const size_t n_step = b.is_mn_major ? 1 : kDepth, k_step = b.is_mn_major ? sums.size() : 1;
  for (size_t n = 0; n < sums.size(); n += kAtOnce) {
    __m256 totals[kAtOnce][2] = {};
    for (uint32_t k = 0; k < kDepth; ++k) {
#pragma unroll
      for (uint32_t i = 0; i < 2 * kAtOnce; ++i) {
        const __m256 factor = _mm256_set1_ps(right[(n + i / 2) * n_step + k * k_step]);
        __m256& total = totals[i / 2][i % 2];
        total = _mm256_fmadd_ps(_mm256_loadu_ps(&left[k][i % 2 * 8]), factor, total);
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < 2 * kAtOnce; ++i) {
      float* half = &sums[n + i / 2].rows[i % 2 * 8];
      _mm256_storeu_ps(half, _mm256_loadu_ps(half) + totals[i / 2][i % 2]);
    }
  }
}

}  // namespace opkiln::mock::wgmma
