#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "core/errors.h"

namespace tpload {

class ScratchFolder {
 public:
  ScratchFolder() : path_(std::filesystem::temp_directory_path() / "tpload-test-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw failure(path_, ": ", errno_text());
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  /// Returns the file's path.
  std::string write(const std::string& name, std::string_view bytes) const {
    std::string file = path_ + '/' + name;
    std::ofstream(file, std::ios::binary) << bytes;
    return file;
  }

 private:
  std::string path_;
};

/// The low `width` bytes of a number, the lowest first.
inline std::string field_of(std::uint64_t number, std::size_t width) {
  return {reinterpret_cast<const char*>(&number), width};
}

inline std::string safetensors_of(const std::string& header, const std::string& data) {
  return field_of(header.size(), 8) + header + data;
}

}  // namespace tpload
