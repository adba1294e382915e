#pragma once

#include <string>
#include <string_view>

namespace tpload {

/// A library that stays open for good, or why it could not be opened.
class Plugin {
 public:
  /// `flags` are dlopen's.
  Plugin(std::string name, int flags);

  /// Whether a file whose name starts so, its own or one that it needs, was not found.
  bool lacks(std::string_view file) const;

  bool is_open() const { return handle_ != nullptr; }
  void require() const;

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  std::string name_;
  void* handle_;
  std::string cause_;
};

}  // namespace tpload
