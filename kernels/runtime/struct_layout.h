// Tells Python where the fields of a kernel's argument struct are, so that the struct is written
// down once, in the header that the kernel reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/runtime/status.h"

// Put this in one .cc file of the core library.
#define OPKILN_SHARE_WITH_PYTHON(Struct) \
  static const ::opkiln::StructLayout k##Struct##Layout(#Struct, Struct{})

namespace opkiln {

class OPKILN_EXPORT StructLayout {
 public:
  struct Field {
    const char* name;
    char format;  // A format character of Python's `struct` module.
    size_t offset;
  };

  template <typename Struct>
  StructLayout(const char* struct_name, const Struct& example)
      : name(struct_name), size(sizeof(Struct)) {
    static_assert(sizeof(Struct) / 4 <= kMaxFields);
    // Clang calls this like printf: for a field, with its indent, type, name and the field itself.
    const auto visit = [&](const char* /*format*/, const auto&... pieces) {
      if constexpr (sizeof...(pieces) == 4) add_field(&example, pieces...);
    };
    __builtin_dump_struct(&example, visit);
    enlist();
  }

  // Returns null if no struct of that name is shared.
  static const StructLayout* find(const char* struct_name);

  static constexpr size_t kMaxFields = 96;
  const char* const name;
  const size_t size;
  Field fields[kMaxFields];
  size_t field_count = 0;

 private:
  template <typename T>
  static constexpr char format_of() {
    if constexpr (std::is_pointer_v<T>)
      return 'P';
    else if constexpr (std::is_same_v<T, float>)
      return 'f';
    else if constexpr (std::is_same_v<T, uint32_t>)
      return 'I';
    else if constexpr (std::is_same_v<T, uint64_t>)
      return 'Q';
    else
      static_assert(false, "a field must be a pointer, float, uint32_t or uint64_t");
  }

  template <typename T>
  void add_field(const void* base, const char* /*indent*/, const char* /*type*/,
                 const char* field_name, const T& field) {
    const size_t offset = reinterpret_cast<const char*>(&field) - static_cast<const char*>(base);
    fields[field_count++] = {field_name, format_of<T>(), offset};
  }

  void enlist();

  const StructLayout* next_ = nullptr;
};

}  // namespace opkiln
