// Finds the plan for a call, and has Python make one if there is none.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <list>
#include <memory>
#include <string>

#include "python/native/plans/plan.h"

namespace opkiln::plans {

// The plans of one function, the most recently used first. The GIL guards the list.
class Cache {
 public:
  // `make` takes the arguments, the signature's numbers and addresses, and the objects that those
  // came from. A function that can also run on its real arguments is passed as `direct`, and takes
  // every call that no plan can serve. One that only checks them needs no placement.
  Cache(const Environment& environment, py::object make, py::object direct, bool needs_placement,
        size_t capacity)
      : environment_(environment),
        make_(std::move(make)),
        direct_(std::move(direct)),
        needs_placement_(needs_placement),
        capacity_(capacity) {}

  py::object operator()(Arguments arguments) {
    Signature signature(environment_, arguments, /*only_plain=*/!direct_.is_none());
    if (!direct_.is_none() && !signature.is_complete) return call(direct_, arguments);
    if (needs_placement_) signature.place();
    // Another thread may drop the entry while the plan runs, so this shares its ownership.
    std::shared_ptr<Plan> plan = find(signature);
    if (!plan) plan = make(arguments, signature);
    return plan->defers ? call(direct_, arguments) : plan->run(environment_, signature);
  }

  size_t size() const { return entries_.size(); }
  void clear() { std::list<Entry>().swap(entries_); }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<Plan> plan;
    py::list types;  // The key holds their addresses, so they must not be freed.
  };

  std::shared_ptr<Plan> find(Signature& signature) {
    if (!signature.is_complete) return {};
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->key != std::string_view(signature.key) ||
          !entry->plan->suits(environment_, signature))
        continue;
      entries_.splice(entries_.begin(), entries_, entry);
      return entry->plan;
    }
    return {};
  }

  std::shared_ptr<Plan> make(Arguments arguments, Signature& signature) {
    py::list given, types;
    for (PyObject* argument : arguments) given.append(py::handle(argument));
    const py::list objects = signature.objects_read(arguments);
    const py::object made = make_(given, signature.numbers, signature.addresses, objects);
    const auto plan = made.cast<std::shared_ptr<Plan>>();
    if (!plan->suits(environment_, signature))
      throw std::logic_error("A plan does not suit its own call.");
    if (!signature.is_complete) return plan;

    for (const py::handle object : objects) {
      if (PyType_Check(object.ptr())) types.append(object);
    }
    entries_.push_front({std::string(signature.key), plan, types});
    // Dropping a plan can run Python code, which must not find the list in mid-change.
    std::list<Entry> dropped;
    if (size() > capacity_) dropped.splice(dropped.end(), entries_, std::prev(entries_.end()));
    return plan;
  }

  const Environment& environment_;
  const py::object make_, direct_;
  const bool needs_placement_;
  const size_t capacity_;
  std::list<Entry> entries_;
};

}  // namespace opkiln::plans
