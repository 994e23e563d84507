// A model of cp.async.bulk.tensor in its tiled mode, from NVIDIA's PTX manual.
#include <algorithm>
#include <cstring>

#include "kernels/portable/warpgroup/mock_interface.h"
#include "tests/mock_device/executor/async_barriers.h"
#include "tests/mock_device/executor/async_proxy.h"

namespace opkiln::mock {
namespace {

// It is what tests/mock_device/tensor_maps.py writes in place of a TensorMap.
struct Encoded {
  static constexpr uint64_t kMark = 0xE7C0DED0'7E7502AA;

  uint64_t mark, address, sizes[5];
  uint64_t strides[4];  // They count bytes, and the first axis has none.
  uint32_t box_rows, span;
};

struct BoxCopy {
  Encoded map;
  int32_t corner[5];  // The instruction's coordinates are signed.
  uint32_t to;

  // Returns null for a row outside the tensor. The sum wraps around, as the engine's does.
  const char* source_row(uint32_t y) const {
    uint64_t address = map.address;
    for (uint32_t axis = 1; axis < 5; ++axis) {
      const uint64_t index = int64_t{corner[axis]} + (axis == 1 ? y : 0);
      if (index >= map.sizes[axis]) return nullptr;
      address += index * map.strides[axis - 1];
    }
    return reinterpret_cast<const char*>(address);
  }

  void operator()() const {
    const AsyncProxy& proxy = of_block<AsyncProxy>();
    const int64_t left = 2 * int64_t{corner[0]}, row_bytes = 2 * map.sizes[0];
    const int64_t begin = std::max<int64_t>(left, 0), end = std::min(left + map.span, row_bytes);
    for (uint32_t y = 0; y < map.box_rows; ++y) {
      char row[128] = {};
      if (const char* source = source_row(y); source != nullptr && begin < end) {
        std::memcpy(row + (begin - left), source + begin, end - begin);
      }
      for (uint32_t x = 0; x < map.span; x += kChunkBytes) {
        const uint32_t address = swizzled(to + y * map.span + x, map.span);
        std::memcpy(proxy.at(address, kChunkBytes), row + x, kChunkBytes);
      }
    }
  }
};

}  // namespace

void start_bulk_copy(void* to, const TensorMap& map, Corner corner, uint64_t* barrier) {
  // A copy of a map would be in a thread's local memory, which the engine cannot read.
  if (!is_in_arguments(&map)) fail("a bulk copy's tensor map is not among the kernel's arguments");
  BoxCopy copy;
  std::memcpy(&copy.map, &map, sizeof(copy.map));
  std::memcpy(copy.corner, &corner, sizeof(copy.corner));
  copy.to = shared_address(to);
  if (copy.map.mark != Encoded::kMark) fail("a bulk copy's tensor map was not encoded");
  if (copy.to % 128) fail("a bulk copy's destination is not aligned to 128 bytes");
  if (corner.column % 8) fail("a bulk copy's first column is not aligned to 16 bytes");

  // Until the copy lands, its destination reads as NaN, which exposes a missing wait.
  const uint32_t bytes = copy.map.box_rows * copy.map.span;
  std::memset(of_block<AsyncProxy>().at(copy.to, bytes), 0xff, bytes);
  land_when_awaited(barrier, bytes, copy);
}

}  // namespace opkiln::mock
