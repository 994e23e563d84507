// Tells Python where the fields of a kernel's argument struct are, so that the struct is written
// down once, in the header that the kernel reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/runtime/status.h"

// Lets Python find a struct by its name. Put this in one .cc file of the core library. The struct
// that a kernel takes needs none: see kernel_facts.h.
#define OPKILN_SHARE_WITH_PYTHON(Struct) \
  static const ::opkiln::NamedLayout k##Struct##Layout(#Struct, ::opkiln::StructLayout::of<Struct>)

namespace opkiln {

class StructLayout {
 public:
  // An inner struct is a field too, and its own fields follow it one level deeper.
  struct Field {
    const char* name;
    const char* type;  // As the header spells it.
    size_t depth;
    char format;  // A format character of Python's `struct` module, or zero for an inner struct.
    size_t offset;
  };

  template <typename Struct>
  static const StructLayout& of() {
    static const StructLayout layout(Struct{});
    return layout;
  }

  static constexpr size_t kMaxFields = 384;
  const size_t size;
  Field fields[kMaxFields];
  size_t field_count = 0;

 private:
  template <typename Struct>
  explicit StructLayout(const Struct& example) : size(sizeof(Struct)) {
    // Clang calls this like printf: with a field's indent, type and name, and then, unless it is a
    // struct, with the field itself.
    const auto visit = [&](const char* /*format*/, const auto&... pieces) {
      if constexpr (sizeof...(pieces) >= 3) add_field(&example, pieces...);
    };
    __builtin_dump_struct(&example, visit);
  }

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
      static_assert(false, "a field must be a pointer, float, uint32_t, uint64_t or a struct");
  }

  Field& add_field(const void* /*base*/, const char* indent, const char* type, const char* name) {
    if (field_count == kMaxFields) __builtin_trap();
    return fields[field_count++] = {name, type, __builtin_strlen(indent) / 2 - 1, 0, 0};
  }

  template <typename T>
  void add_field(const void* base, const char* indent, const char* type, const char* name,
                 const T& value) {
    Field& field = add_field(base, indent, type, name);
    field.format = format_of<T>();
    field.offset = reinterpret_cast<const char*>(&value) - static_cast<const char*>(base);
  }
};

using LayoutGetter = const StructLayout& (*)();

class OPKILN_EXPORT NamedLayout {
 public:
  NamedLayout(const char* name, LayoutGetter layout);

  // Returns null if no struct of that name is shared.
  static const StructLayout* find(const char* name);

 private:
  const char* const name_;
  const LayoutGetter layout_;
  const NamedLayout* const next_;
};

}  // namespace opkiln
