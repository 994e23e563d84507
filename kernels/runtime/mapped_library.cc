// Finds libraries that are already loaded, by walking the dynamic linker's list.
#include "kernels/runtime/mapped_library.h"

#include <dlfcn.h>
#include <link.h>

#include <string_view>

namespace opkiln {
namespace {

struct Search {
  std::string_view prefix;
  const char* path = nullptr;
};

int match_file_name(dl_phdr_info* library, size_t /*size*/, void* data) {
  Search& search = *static_cast<Search*>(data);
  const std::string_view path = library->dlpi_name;
  if (!path.substr(path.rfind('/') + 1).starts_with(search.prefix)) return 0;
  search.path = library->dlpi_name;
  return 1;
}

}  // namespace

MappedLibrary::MappedLibrary(const char* prefix) {
  Search search{prefix};
  if (dl_iterate_phdr(match_file_name, &search) != 0) {
    handle_ = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
  }
}

void* MappedLibrary::symbol(const char* name) const { return dlsym(handle_, name); }

const char* library_holding(const void* address) {
  Dl_info info;
  return dladdr(address, &info) != 0 ? info.dli_fname : "";
}

}  // namespace opkiln
