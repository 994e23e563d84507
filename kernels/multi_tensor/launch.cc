// Launches multi-tensor kernels: fills a table for each launch, and reduces the partial sums.
#include "kernels/multi_tensor/launch.h"

#include <algorithm>

#include "kernels/runtime/struct_layout.h"

namespace opkiln::multi_tensor {
namespace {

OPKILN_SHARE_WITH_PYTHON(StepOptions);

// Waking a CPU thread takes about as long as updating this many elements.
constexpr uint64_t kElementsWorthAThread = 32768;

template <typename Struct>
Launcher::Bytes bytes_of(const Struct& arguments) {
  return std::as_bytes(std::span(&arguments, 1));
}

}  // namespace

uint64_t Launcher::count_partials(uint32_t gpu_tile_size) const {
  uint64_t blocks = 0;
  for (const Operands& row : tensors_.rows)
    blocks += count_tiles(row.size, tile_size(gpu_tile_size));
  return kMaxSums * blocks;
}

Status Launcher::run(const Kernel& kernel, uint32_t gpu_tile_size, Bytes options, float* partials,
                     Totals* totals) const {
  struct {
    TensorTable table;
    std::byte options[kMaxOptionBytes];
  } arguments{{partials, totals, 0, {}}, {}};
  if (options.size() > kMaxOptionBytes) return {"the kernel's options", "too large"};
  std::ranges::copy(options, arguments.options);
  // A struct is padded to its alignment, and the driver checks the size.
  const size_t size = sizeof(TensorTable) +
                      count_tiles(options.size(), alignof(TensorTable)) * alignof(TensorTable);

  Planner planner(tensors_, tile_size(gpu_tile_size));
  while (const uint32_t blocks = planner.fill(arguments.table)) {
    uint64_t elements = 0;
    for (const TableRow& row : std::span(arguments.table.rows, arguments.table.row_count)) {
      elements += row.size;
    }
    const Queue queue = queue_.with_threads_up_to(elements / kElementsWorthAThread);
    OPKILN_RETURN_IF_FAILED(
        queue.launch(kernel, blocks, kThreads, bytes_of(arguments).first(size)));
    if (partials != nullptr) arguments.table.partials += kMaxSums * blocks;
  }
  return {};
}

Status Launcher::advance_step_counts(const Kernel& kernel, const float* skip) const {
  StepCounts arguments{skip, 0, {}};
  for (auto rows = tensors_.rows; !rows.empty(); rows = rows.subspan(arguments.size)) {
    arguments.size = std::min<size_t>(rows.size(), StepCounts::kMaxSize);
    std::ranges::transform(rows.first(arguments.size), arguments.counts, &Operands::step_count);
    OPKILN_RETURN_IF_FAILED(queue_.launch(kernel, /*blocks=*/1, kThreads, bytes_of(arguments)));
  }
  return {};
}

Status Launcher::update(const Kernel& kernel, Bytes options, Totals* totals) const {
  // A kernel with 8-bit state takes the longer tile, to pay for working out its codebook.
  const uint32_t gpu_tile_size = tensors_.group_size != 0 ? kLongTileSize : kUpdateTileSize;
  return run(kernel, gpu_tile_size, options, /*partials=*/nullptr, totals);
}

Status Launcher::measure(const Kernel& kernel, const Kernel& add_partials, Bytes options,
                         float* partials, Totals* totals) const {
  OPKILN_RETURN_IF_FAILED(run(kernel, kUpdateTileSize, options, partials, totals));

  Segments arguments{partials, totals, /*keeps_totals=*/false, {}};
  for (auto rows = tensors_.rows; !rows.empty();) {
    const uint32_t size = std::min<size_t>(rows.size(), Segments::kMaxSize);
    uint32_t end = 0;
    for (uint32_t i = 0; i < size; ++i) {
      end += count_tiles(rows[i].size, tile_size(kUpdateTileSize));
      arguments.segments[i] = {end, rows[i].origin.parameter};
    }
    OPKILN_RETURN_IF_FAILED(
        queue_.with_threads_up_to(1).launch(add_partials, size, kThreads, bytes_of(arguments)));
    arguments.partials += uint64_t{kMaxSums} * end;
    rows = rows.subspan(size);
  }
  return {};
}

Status Launcher::add_grad_squares(const Kernel& kernel, const Kernel& add_partials,
                                  Bytes step_options, float* partials, Totals* total,
                                  bool first) const {
  // The rule has no options, but its empty struct takes a byte.
  std::byte options[sizeof(StepOptions) + 1] = {};
  if (step_options.size() != sizeof(StepOptions)) return {"the step's options", "the wrong size"};
  std::ranges::copy(step_options, options);
  OPKILN_RETURN_IF_FAILED(run(kernel, kLongTileSize, options, partials, total));

  const auto blocks = static_cast<uint32_t>(partials_for_grad_squares() / kMaxSums);
  const Segments arguments{partials, total, /*keeps_totals=*/!first, {{blocks, /*total=*/0}}};
  return queue_.launch(add_partials, /*blocks=*/1, kThreads, bytes_of(arguments));
}

}  // namespace opkiln::multi_tensor
