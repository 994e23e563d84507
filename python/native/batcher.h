// Sorts the parameters of an optimizer's update into batches that one kernel can take.
//
// A row is one parameter's operands. It is regular if they are dense, of one layout, and on one
// device. This loop only tells regular rows from the rest. Python looks at the rest, and either
// says what is wrong with them or makes regular copies.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/multi_tensor/launch.h"
#include "kernels/multi_tensor/overlap.h"
#include "python/native/tensor_reader.h"

namespace opkiln {

using DTypes = std::array<const DType*, multi_tensor::kMaxOperands>;  // Null where unused.
using Origins = std::vector<std::pair<uint32_t, uint32_t>>;

// Rows with the same dtypes, on one device.
struct Batch {
  py::object placement;  // None for the host.
  DTypes dtypes;
  uint32_t group_size;
  size_t first_row;
  std::vector<multi_tensor::Operands> rows;

  multi_tensor::Launcher on(const Queue& queue) const {
    multi_tensor::Tensors tensors{rows, {}, group_size};
    std::ranges::transform(dtypes, tensors.element_bytes,
                           [](const DType* dtype) { return dtype ? dtype->bytes : 0; });
    return {queue, tensors};
  }
};

class Batcher {
 public:
  Batcher(const TensorReader& reader, py::function placement)
      : reader_(reader), placement_(std::move(placement)) {}

  // `columns` has one list for each operand, and `read_only` a bit for each that is not written.
  // No other code may hold these lists. Without `origins`, row i is the whole of parameter i.
  // `group_size` is as in multi_tensor::Tensors. Returns the batches, and the rows that are in
  // none.
  std::pair<std::vector<Batch>, std::vector<size_t>> add(std::vector<py::list> columns,
                                                         uint32_t read_only,
                                                         const std::optional<py::list>& counts,
                                                         const std::optional<Origins>& origins,
                                                         bool host_only, uint32_t group_size) {
    operands_ = columns.size();
    group_size_ = group_size;
    if (operands_ == 0 || operands_ > multi_tensor::kMaxOperands) {
      throw py::value_error("wrong number of operands");
    }
    if (counts) columns.push_back(*counts);
    width_ = columns.size();
    const size_t rows = columns[0].size();
    for (const py::list& column : columns) {
      if (column.size() != rows) throw py::value_error("columns of different lengths");
    }

    if (origins && origins->size() != rows) throw py::value_error("wrong number of origins");

    std::vector<Batch> batches;
    std::vector<size_t> irregular;
    // An exact reservation would copy the whole list again for each of many small updates.
    extents_.reserve(std::bit_ceil(extents_.size() + rows * width_));
    for (size_t row = 0; row < rows; ++row) {
      for (size_t i = 0; i < width_; ++i) {
        reader_.prefetch_ahead_of(columns[i], row, TorchFunctions::kStorage);
        objects_[i] = PyList_GET_ITEM(columns[i].ptr(), row);
      }
      multi_tensor::Operands tensors{};
      const py::object place = read_row(tensors) ? place_of_row(host_only) : py::object();
      if (!place) {
        irregular.push_back(row);
        continue;
      }

      tensors.origin = {static_cast<uint32_t>(row), 0};
      if (origins) std::tie(tensors.origin.parameter, tensors.origin.first_index) = (*origins)[row];
      DTypes dtypes{};
      for (size_t i = 0; i < operands_; ++i) dtypes[i] = views_[i].dtype;
      auto batch = std::ranges::find_if(batches, [&](const Batch& each) {
        return each.dtypes == dtypes && same(each.placement, place);
      });
      if (batch == batches.end()) {
        batch = batches.insert(batch, {place, dtypes, group_size, row, {}});
        batch->rows.reserve(rows - row);
      }
      batch->rows.push_back(tensors);
      for (size_t i = 0; i < operands_; ++i) {
        const uint64_t size = is_scales(i) ? views_[i].size() : tensors.size;
        add_extent_at(tensors.addresses[i], size * dtypes[i]->bytes, !(read_only >> i & 1));
      }
      if (counts) add_extent_at(tensors.step_count, sizeof(float), /*written=*/true);
    }
    return {std::move(batches), std::move(irregular)};
  }

  // Adds memory to the overlap check that the update uses other than through a batch.
  void add_extent(uintptr_t begin, uint64_t bytes, bool written) {
    if (bytes > 0) extents_.emplace_back(begin, bytes, written);
  }

  bool has_overlap() const { return multi_tensor::has_overlap(extents_); }

 private:
  bool is_scales(size_t operand) const {
    return group_size_ != 0 && operand == multi_tensor::kScalesOperand;
  }

  // Groups follow the order of the indices, so their tensors must be contiguous.
  bool are_scales_of(const TensorView& scales, const TensorView& param) const {
    const auto groups = static_cast<int64_t>(multi_tensor::count_tiles(param.size(), group_size_));
    return param.is_contiguous() && scales.is_contiguous() && scales.rank == 2 &&
           scales.shape[0] == groups && scales.shape[1] == multi_tensor::kScalesInGroup;
  }

  // Returns whether the operands are dense and of one layout, and the step count is one float.
  bool read_row(multi_tensor::Operands& tensors) {
    for (size_t i = 0; i < width_; ++i) {
      if (!reader_.read(objects_[i], views_[i])) return false;
    }
    const TensorView& first = views_[0];
    if (!first.is_dense()) return false;
    tensors.size = first.size();
    tensors.addresses[0] = first.address;
    for (size_t i = 1; i < operands_; ++i) {
      const TensorView& view = views_[i];
      if (!(is_scales(i) ? are_scales_of(view, first) : view.has_layout_of(first))) return false;
      tensors.addresses[i] = views_[i].address;
    }
    if (width_ == operands_) return true;
    const TensorView& count = views_[operands_];
    tensors.step_count = reinterpret_cast<float*>(count.address);
    return count.dtype == kFloat32 && count.size() == 1;
  }

  void add_extent_at(const void* begin, uint64_t bytes, bool written) {
    add_extent(reinterpret_cast<uintptr_t>(begin), bytes, written);
  }

  static bool same(py::handle a, py::handle b) { return a.is(b) || a.equal(b); }

  // Returns the placement that the whole row shares, or null. All tensors on a GPU have the same
  // placement, so Python is asked once for each GPU. For host memory it is asked about every
  // tensor, because the mock device keeps many GPUs there.
  py::object place_of_row(bool host_only) {
    const int64_t device = views_[0].device;
    for (size_t i = 1; i < width_; ++i) {
      if (views_[i].device != device) return {};
    }
    if (device != TensorView::kHostMemory) {
      if (host_only) return {};
      py::object& place = places_[device];
      if (!place) place = placement_(objects_[0]);
      return place.is_none() ? py::object() : place;  // None, here, is a device of another kind.
    }
    if (host_only) return py::none();
    py::object place = placement_(objects_[0]);
    for (size_t i = 1; i < width_; ++i) {
      if (!same(placement_(objects_[i]), place)) return {};
    }
    return place;
  }

  const TensorReader& reader_;
  py::function placement_;
  std::map<int64_t, py::object> places_;
  std::vector<multi_tensor::Extent> extents_;

  // The row in hand: its operands and then, if it is wider than those, a step count.
  size_t operands_ = 0, width_ = 0;
  uint32_t group_size_ = 0;
  std::array<py::handle, multi_tensor::kMaxOperands + 1> objects_;
  std::array<TensorView, multi_tensor::kMaxOperands + 1> views_;
};

}  // namespace opkiln
