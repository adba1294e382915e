#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>

namespace tpload {

/// Numbers of the given widths in bytes, little-endian.
inline std::string packed(std::initializer_list<std::pair<int, std::uint64_t>> numbers) {
  std::string bytes;
  for (const auto& [count, number] : numbers) {
    for (int i = 0; i < count; ++i) bytes += static_cast<char>(number >> (8 * i));
  }
  return bytes;
}

}  // namespace tpload
