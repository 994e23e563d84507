// The two passes of an autograd.Function whose work is all in plans. Autograd's thread has slept
// before each backward pass, and with its caches cold, any Python there takes twice as long.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "python/native/plans/signature.h"

namespace opkiln::plans {

// The first argument of each pass is autograd's context.
struct Pass {
  const py::str to_save = interned("to_save"), saved_tensors = interned("saved_tensors");
  const py::str options = interned("options"), needs_input_grad = interned("needs_input_grad");
  const py::str materialize_grads = interned("materialize_grads");
};

// A plan has done the work. The second argument holds its outputs, the tensors to save and options.
struct ForwardPass : Pass {
  py::object operator()(Arguments arguments) const {
    const py::handle context = arguments[0];
    const auto results = py::reinterpret_borrow<py::tuple>(arguments[1]);
    context.attr(to_save) = results[1];
    context.attr(options) = results[2];
    context.attr(materialize_grads) = false;
    return results[0];
  }
};

// `function` takes the saved tensors, the options, which inputs need gradients, and the gradients.
struct BackwardPass : Pass {
  py::object function;

  py::object operator()(Arguments arguments) const {
    const py::handle context = arguments[0];
    const py::object saved = context.attr(saved_tensors), kept = context.attr(options),
                     needs = context.attr(needs_input_grad);
    std::vector<PyObject*> all = {saved.ptr(), kept.ptr(), needs.ptr()};
    all.insert(all.end(), arguments.begin() + 1, arguments.end());
    return call(function, all);
  }
};

}  // namespace opkiln::plans
