// Decides how much of torch a call of an op must pass through. The dispatcher, with its way back
// into Python, takes longer than a small kernel does, so a call goes there only if it must.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <vector>

#include "python/native/plans/signature.h"

namespace opkiln::plans {

struct Router {
  const Environment& environment;
  // Functions that return something true while a mode of torch's must see every op.
  std::vector<py::object> modes;
  py::object forward_ad;  // The module, whose level of dual tensors is such a mode too.
  // The three ways: straight to the plan, through an autograd.Function, and through the dispatcher.
  py::object direct, differentiable, dispatched;

  const py::str level_name = interned("_current_level");
  const py::str requires_grad_name = interned("requires_grad");

  py::object operator()(Arguments arguments) const {
    // Arguments without a tensor are a planner's specs, which Python adds to the plan.
    if (!any_tensor(arguments, [](PyObject*) { return true; }) || is_in_a_mode() ||
        any_tensor(arguments, [&](PyObject* each) { return !is_plain(each); })) {
      return call(dispatched, arguments);
    }
    const auto requires_grad = [&](PyObject* tensor) {
      return checked(PyObject_GetAttr(tensor, requires_grad_name.ptr())).ptr() == Py_True;
    };
    const bool records =
        is_true(environment.is_grad_enabled) && any_tensor(arguments, requires_grad);
    return call(records ? differentiable : direct, arguments);
  }

 private:
  bool is_in_a_mode() const {
    const auto is_on = [](py::handle mode) { return PyObject_IsTrue(call(mode).ptr()); };
    return std::ranges::any_of(modes, is_on) ||
           PyLong_AsLong(forward_ad.attr(level_name).ptr()) >= 0;
  }

  // A schema's list of tensors counts too.
  bool any_tensor(Arguments arguments, const auto& predicate) const {
    const auto holds = [&](PyObject* object) {
      return environment.reader.is_tensor(object) && predicate(object);
    };
    return std::ranges::any_of(arguments, [&](PyObject* each) {
      if (!PyTuple_Check(each) && !PyList_Check(each)) return holds(each);
      return std::ranges::any_of(
          Arguments(PySequence_Fast_ITEMS(each), PySequence_Fast_GET_SIZE(each)), holds);
    });
  }

  // The batched gradients of a vectorized Jacobian have no storage, and torch's lazy zeros have no
  // memory. The widest dtype has 16 bytes; to suspect a tensor wrongly costs only time.
  bool is_plain(PyObject* tensor) const {
    TensorView view;
    return environment.reader.has_plain_type(tensor) && environment.reader.inspect(tensor, view) &&
           !view.is_meta && view.has_memory(16);
  }
};

}  // namespace opkiln::plans
