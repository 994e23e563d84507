// The extension module opkiln._native, which binds the core library. Its Python types are in
// python/opkiln/_native.pyi.
#include <pybind11/pybind11.h>

#include "python/native/all_reduce.h"
#include "python/native/backlog.h"
#include "python/native/bind_batches.h"
#include "python/native/bind_layouts.h"
#include "python/native/bind_runtime.h"
#include "python/native/offload.h"
#include "python/native/plans/bind.h"
#include "python/native/resources.h"
#include "python/native/shortcut.h"

namespace opkiln {

PYBIND11_MODULE(_native, module) {
  bind_driver(module);
  bind_cpu(module);
  backlog::bind(module);
  bind_queue(module);
  bind_layouts(module);
  bind_tensors(module);
  bind_batch(module);
  plans::bind(module);
  shortcut::bind(module);
  resources::bind(module);
  all_reduce::bind(module);
  offload::bind(module);
}

}  // namespace opkiln
