// Turns the core library's statuses into Python's DriverError.
#pragma once

#include <stdexcept>
#include <string>

#include "kernels/runtime/status.h"

namespace opkiln {

struct DriverError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(const Status& status) {
  if (!status.failed()) return;
  const std::string code = status.code == 0 ? "" : " (error " + std::to_string(status.code) + ")";
  throw DriverError(std::string(status.subject) + ": " + status.problem + code);
}

}  // namespace opkiln
