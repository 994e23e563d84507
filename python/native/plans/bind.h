// Binds plans, their caches and the router. Their Python types are in python/opkiln/_native.pyi.
#pragma once

#include <cxxabi.h>
#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <tuple>

#include "python/native/plans/cache.h"
#include "python/native/plans/node.h"
#include "python/native/plans/router.h"

namespace opkiln::plans {

// Returns a built-in function that calls `target`. pybind11's own dispatch would build a tuple and
// search for an overload, which takes about as long as finding and running a plan does.
template <typename Target>
py::object as_function(const std::shared_ptr<Target>& target) {
  using Held = std::shared_ptr<Target>;
  const auto entry = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    try {
      Target& held = **static_cast<Held*>(PyCapsule_GetPointer(self, nullptr));
      return held(Arguments(arguments, count)).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (abi::__forced_unwind&) {  // To swallow the end of a thread would abort the process.
      throw;
    } catch (...) {
      py::detail::try_translate_exceptions();
    }
    return static_cast<PyObject*>(nullptr);
  };
  static PyMethodDef method = {"opkiln_call", reinterpret_cast<PyCFunction>(uintptr_t(entry)),
                               METH_FASTCALL, nullptr};
  const py::capsule self(new Held(target), [](void* held) { delete static_cast<Held*>(held); });
  return checked(PyCFunction_New(&method, self.ptr()));
}

template <typename... Kinds>
void add_step(Plan& plan, py::handle step) {
  ((py::isinstance<Kinds>(step) ? plan.steps.push_back(step.cast<Kinds>()) : void()), ...);
}

inline void bind_steps(py::module_& module) {
  using enum Operation;
  py::native_enum<Operation>(module, "Operation", "enum.Enum")
      .value("CONSTANT", kConstant)
      .value("ADD", kAdd)
      .value("SUBTRACT", kSubtract)
      .value("MULTIPLY", kMultiply)
      .value("DIVIDE", kDivide)
      .value("REMAINDER", kRemainder)
      .value("SHIFT", kShift)
      .value("AND", kAnd)
      .value("OR", kOr)
      .value("LESS", kLess)
      .value("EQUAL", kEqual)
      .value("MINIMUM", kMinimum)
      .value("MAXIMUM", kMaximum)
      .value("BIT_LENGTH", kBitLength)
      .value("RATIO", kRatio)
      .value("FLOAT_LESS", kFloatLess)
      .value("FLOAT_AT_MOST", kFloatAtMost)
      .value("NARROW", kNarrow)
      .value("REQUIRE", kRequire)
      .value("FIT", kFit)
      .finalize();

  py::class_<Instruction>(module, "Instruction")
      .def(py::init<Operation, uint32_t, int64_t, uint32_t>());
  py::class_<Arithmetic>(module, "Arithmetic")
      .def(py::init<std::vector<Instruction>, std::vector<Instruction>, uint32_t>());
  py::class_<Register>(module, "Register").def(py::init<uint32_t, bool>());
  py::class_<Slot>(module, "Slot").def(py::init<uint32_t>());
  py::class_<Free>(module, "Free").def(py::init<uint32_t>());
  py::class_<BumpVersion>(module, "BumpVersion").def(py::init<uint32_t>());
  py::class_<Launch::Patch>(module, "Patch")
      .def(py::init<uint32_t, uint32_t, uint32_t, std::optional<uint32_t>>());

  py::class_<Call>(module, "Call")
      .def(py::init([](py::object function, py::tuple values, py::tuple keywords, uint32_t result) {
        return Call{function, Value(values), keywords, result};
      }));

  py::class_<Conform>(module, "Conform").def(py::init<Call, std::string, uint32_t>());

  py::class_<Launch>(module, "Launch")
      .def(py::init([](Kernel kernel, uint32_t blocks, uint32_t threads, std::string arguments,
                       std::vector<Launch::Patch> patches, std::vector<uint32_t> tensor_maps) {
        if (arguments.size() > Launch::kMostBytes) throw py::value_error("The struct is too big.");
        if (!tensor_maps.empty() && !kernel.driver) throw py::value_error("The CPU has no TMA.");
        return Launch{kernel, blocks, threads, arguments, patches, tensor_maps};
      }));
}

inline void bind(py::module_& module) {
  bind_steps(module);

  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init([](Arithmetic arithmetic, uint32_t slots, py::list steps, py::object result,
                       bool calls_torch, std::optional<int64_t> current_gpu) {
        Plan plan{arithmetic, slots, {}, Value(result), calls_torch, current_gpu, false};
        for (const py::handle step : steps)
          add_step<Call, Conform, Launch, Free, BumpVersion>(plan, step);
        return plan;
      }))
      .def_static("deferring", [](Arithmetic guards) {
        return Plan{guards, 0, {}, Value(py::none()), false, {}, /*defers=*/true};
      });

  // Caches and routers refer to it for as long as the process lives.
  py::class_<Environment, std::unique_ptr<Environment, py::nodelete>>(module, "Environment")
      .def(py::init([](py::object reader, py::object placement_module, py::object torch) {
        return new Environment{reader.release().cast<const TensorReader&>(),
                               placement_module,
                               placement_module.attr("current_gpu"),
                               placement_module.attr("current_stream"),
                               torch.attr("dtype"),
                               torch.attr("is_grad_enabled"),
                               torch.attr("_C").attr("_set_grad_enabled"),
                               torch.attr("get_num_threads")};
      }));

  py::class_<Cache, std::shared_ptr<Cache>>(module, "PlanCache")
      .def(py::init<const Environment&, py::object, py::object, bool, size_t>())
      .def("as_function", as_function<Cache>)
      .def("__len__", &Cache::size)
      .def("clear", &Cache::clear);

  module.attr("forward_pass") = as_function(std::make_shared<ForwardPass>());
  module.def("backward_pass", [](py::object function) {
    const py::object pass = as_function(std::make_shared<BackwardPass>(Pass{}, function));
    return checked(PyInstanceMethod_New(pass.ptr()));
  });

  module.def("router", [](const Environment& environment, std::vector<py::object> modes,
                          py::object forward_ad, py::object direct, py::object differentiable,
                          py::object dispatched) {
    return as_function(std::make_shared<Router>(environment, modes, forward_ad, direct,
                                                differentiable, dispatched));
  });
}

}  // namespace opkiln::plans
