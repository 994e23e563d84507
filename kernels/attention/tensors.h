// One head's rows in global memory, however they are laid out, and the numbers beside them.
#pragma once

#include "kernels/attention/place.h"
#include "kernels/portable/floats.h"
#include "kernels/portable/math.h"

namespace opkiln::attention {

// There is at least one row. The stride counts bytes, so that an address takes one multiply-add.
template <typename T>
struct Rows {
  char* address;
  uint32_t stride, count, size;

  OPKILN_DEVICE bool has_column(uint32_t x) const { return x < size; }
  OPKILN_DEVICE T* column(uint32_t x) const {
    return reinterpret_cast<T*>(address) + (has_column(x) ? x : 0);
  }
  OPKILN_DEVICE static T* after(T* start, uint32_t rows, uint32_t stride) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(start) + uint64_t{rows} * stride);
  }

  // Returns element (y, x) or, past the edges, one that exists.
  OPKILN_DEVICE T* nearest(uint32_t y, uint32_t x) const {
    return after(column(x), smaller(y, count - 1), stride);
  }
};

// The queries of a group of heads, interleaved.
template <typename T>
struct GroupedRows : Rows<T> {
  const Divisor& group;
  uint64_t head_stride;

  OPKILN_DEVICE T* nearest(uint32_t y, uint32_t x) const {
    y = smaller(y, this->count - 1);
    const uint32_t head = split_off(y, group);
    return this->after(this->column(x), y, this->stride) + head * head_stride;
  }
};

// Rows whose pages a block table lists.
template <typename T>
struct PagedRows : Rows<T> {
  const Cache& cache;
  const uint32_t* table;
  uint64_t page_stride;
  uint32_t first;  // The pages before this row are behind the window, and may have been freed.

  OPKILN_DEVICE T* nearest(uint32_t y, uint32_t x) const {
    y = smaller(larger(y, first), this->count - 1);
    const uint32_t index = divide(y, cache.page),
                   page = clamp_index(load(table + index), cache.entry_count - 1);
    return this->after(this->column(x), y - index * cache.page.value, this->stride) +
           page * page_stride;
  }

  // Returns dense rows that are right for the page of row y, which the whole warp must share.
  OPKILN_DEVICE Rows<T> around(uint32_t y) const {
    const uint32_t index = divide(y, cache.page),
                   page = load_index(table + index, cache.entry_count - 1);
    Rows<T> rows = *this;
    rows.address += static_cast<int64_t>(page * (2 * page_stride) -
                                         uint64_t{index * cache.page.value} * rows.stride);
    return rows;
  }
};

template <typename V>
OPKILN_DEVICE Rows<typename V::T> rows_of(const Heads& tensor, const Place& place, Span span) {
  const uint64_t first = place.offset_in(tensor) + uint64_t{span.first} * tensor.row_stride;
  const uint32_t size = V::kIsPlain ? V::kDepth * tile::kSize : tensor.size;
  return {static_cast<char*>(tensor.address) + 2 * first, 2 * tensor.row_stride, span.count, size};
}

template <typename V>
OPKILN_DEVICE auto query_rows(const Attention& job, const Heads& tensor, const Place& place) {
  auto rows = rows_of<V>(tensor, place, place.queries);
  if constexpr (V::kIsCached) {
    rows.count *= job.group;
    return GroupedRows<typename V::T>{rows, job.grid.group, tensor.head_stride};
  } else {
    return rows;
  }
}

template <typename V>
OPKILN_DEVICE auto key_rows(const Heads& tensor, Place place) {
  place.head = place.key_head;
  return rows_of<V>(tensor, place, place.keys);
}

// Loads an element's bits. They are decoded apart, so that the load can overlap other work.
OPKILN_DEVICE uint32_t load_bits(const void* tensor, uint64_t index, uint32_t dtype) {
  if (dtype == kFloat32) return load(static_cast<const uint32_t*>(tensor) + index);
  if (dtype == kBool) return load(static_cast<const uint8_t*>(tensor) + index);
  return load(static_cast<const uint16_t*>(tensor) + index);
}

OPKILN_DEVICE uint32_t load_bits(const Numbers& numbers, const Place& place, uint32_t i) {
  return load_bits(numbers.address, place.offset_in(numbers) + uint64_t{i} * numbers.stride,
                   numbers.dtype);
}

// A bool is a mask, which adds 0 or -inf.
OPKILN_DEVICE float decode(uint32_t bits, uint32_t dtype) {
  const float wide = bit_cast<float>(dtype == kBFloat16 ? bits << 16 : bits);
  const float mask = bits ? 0.0f : -kInfinity, half = widen(Half{static_cast<uint16_t>(bits)});
  return dtype == kBool ? mask : dtype == kFloat16 ? half : wide;
}

// Masks are often the lowest number of their dtype. The sum of two such, times log2(e), must stay
// finite: in torch, a row that has nothing else gives an average, and only -inf gives zeros.
OPKILN_DEVICE float decode_bias(uint32_t bits, uint32_t dtype, float lowest) {
  constexpr float kLargestBias = 0x1p125f;
  float bias = decode(bits, dtype);
  bias = bias < lowest ? lowest : bias;
  return is_finite(bias) ? clamp(bias, -kLargestBias, kLargestBias) : bias;
}

// Returns a head's slope or sink, times log2(e).
OPKILN_DEVICE float number_of(const Numbers& numbers, const Place& place) {
  return decode_bias(load_bits(numbers, place, 0), numbers.dtype, -kInfinity) * kLog2E;
}

}  // namespace opkiln::attention
