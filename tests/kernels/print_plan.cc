// Prints the plan for tensors of the given sizes, in 2-byte elements, which need no real memory.
// Tensor i is at address (i + 1) << 48. Each line is a launch: its blocks, then for each row its
// address, size and first block.
#include <iostream>
#include <string>
#include <vector>

#include "kernels/multi_tensor/plan.h"

int main(int argc, char** argv) {
  using namespace opkiln::multi_tensor;
  std::vector<Operands> tensors;
  for (uint64_t i = 1; i < static_cast<uint64_t>(argc); ++i) {
    tensors.push_back({{reinterpret_cast<char*>(i << 48)}, nullptr, std::stoull(argv[i]), {}});
  }
  std::cout << kThreads << ' ' << kUpdateTileSize << '\n';
  Planner planner({tensors, /*element_bytes=*/{2}}, kUpdateTileSize);
  TensorTable table;
  while (const uint32_t blocks = planner.fill(table)) {
    std::cout << blocks;
    for (const TableRow& row : std::span(table.rows, table.row_count)) {
      std::cout << ' ' << reinterpret_cast<uintptr_t>(row.operands[0]) << ' ' << row.size << ' '
                << row.first_block;
    }
    std::cout << '\n';
  }
}
