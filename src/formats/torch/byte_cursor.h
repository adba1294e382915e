#pragma once

#include <cstring>
#include <string_view>

#include "core/arithmetic.h"
#include "core/errors.h"

namespace tpload {

/// The number in up to 8 bytes.
inline std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t number = 0;
  for (std::size_t i = bytes.size(); i > 0; --i) {
    number = number << 8U | static_cast<std::uint8_t>(bytes[i - 1]);
  }
  return number;
}

/// Numbers of the given widths in bytes, little-endian.
inline std::string packed(std::initializer_list<std::pair<int, std::uint64_t>> numbers) {
  std::string bytes;
  for (const auto& [count, number] : numbers) {
    for (int i = 0; i < count; ++i) bytes += static_cast<char>(number >> (8 * i));
  }
  return bytes;
}

/// Takes little-endian fields off the front of untrusted bytes.
class ByteCursor {
 public:
  /// The bytes ended inside a field.
  class Exhausted : public Error {
   public:
    explicit Exhausted(std::string_view what)
        : Error(failure("its ", what, " ends early; the file is cut short or damaged, so copy or ",
                        "download it again")) {}
  };

  ByteCursor(std::string_view bytes, std::string_view what) : rest_(bytes), what_(what) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) throw Exhausted(what_);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  /// Up to the next newline, which is dropped.
  std::string_view take_line() {
    const std::string_view line = take(rest_.find('\n'));
    take(1);
    return line;
  }

  template <class Number>
  Number get() {
    Number value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  /// A 64-bit size or offset, small enough to add to another.
  int64_t get_size() {
    return checked_add(static_cast<int64_t>(std::min(get<std::uint64_t>(), kHuge)), 0);
  }

 private:
  static constexpr std::uint64_t kHuge = std::uint64_t{1} << 62U;

  std::string_view rest_;
  std::string_view what_;
};

}  // namespace tpload
