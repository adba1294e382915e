#include "core/plugin.h"

#include <dlfcn.h>

#include "core/errors.h"

namespace tpload {

Plugin::Plugin(std::string name, int flags)
    : name_(std::move(name)),
      handle_(dlopen(name_.c_str(), flags)),
      cause_(handle_ == nullptr ? dlerror() : "") {}

bool Plugin::lacks(std::string_view file) const {
  return cause_.starts_with(file) &&
         cause_.find(": cannot open shared object file") != std::string::npos;
}

void Plugin::require() const {
  if (is_open()) return;
  throw failure("cannot load ", name_, ": ", cause_,
                "; load the modules that tpload was built with, or rebuild it");
}

void* Plugin::address_of(const char* name) const {
  require();
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw failure("a library lacks ", name, "; rebuild tpload");
  return address;
}

}  // namespace tpload
