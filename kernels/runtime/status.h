// How the core library reports failure.
//
// The core library and each Python module have their own static libstdc++, so no exception and no
// object that owns memory passes between them.
#pragma once

#define OPKILN_EXPORT __attribute__((visibility("default")))

#define OPKILN_RETURN_IF_FAILED(call) \
  if (const ::opkiln::Status status = (call); status.failed()) return status

namespace opkiln {

// Both strings live as long as the process.
struct [[nodiscard]] Status {
  const char* subject = nullptr;  // The function or library at fault.
  const char* problem = nullptr;
  int code = 0;  // The driver's error code, if it was the driver that failed.

  bool failed() const { return subject != nullptr; }
};

}  // namespace opkiln
