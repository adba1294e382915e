#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/view.h"

// A compact encoding for values that ranks send each other or hash. It is no file format: both
// ends are the same build. A struct takes part with `auto fields() { return std::tie(...); }`.

namespace tpload {

class WireWriter {
 public:
  template <class... Values>
  WireWriter& operator()(const Values&... values) {
    (put(values), ...);
    return *this;
  }

  std::string take() { return std::move(bytes_); }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      std::apply(*this, const_cast<T&>(value).fields());
    }
  }
  template <class T>
  void put(const std::vector<T>& values) {
    put(values.size());
    for (const T& value : values) put(value);
  }
  template <class T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }
  void put(const std::string& text) {
    put(text.size());
    bytes_ += text;
  }
  void put(const Dims& dims) {
    put(static_cast<std::uint8_t>(dims.size()));
    for (const int64_t value : dims) put(value);
  }
  void put(const Box& box) { (*this)(box.origin, box.shape); }
  void put(const View& view) { (*this)(view.box, view.offset, view.strides, view.dtype); }

  std::string bytes_;
};

class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }

 private:
  /// Throws if fewer bytes are left.
  std::string_view take(std::size_t count);

  template <class T>
  void get(T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
    } else {
      std::apply(*this, value.fields());
    }
  }
  template <class T>
  void get(std::vector<T>& values) {
    values.resize(get_count());
    for (T& value : values) get(value);
  }
  template <class T>
  void get(std::optional<T>& value) {
    value.reset();
    if (take(1).front() != 0) get(value.emplace());
  }
  void get(std::string& text) { text = take(get_count()); }
  void get(Dims& dims);
  void get(Box& box) { (*this)(box.origin, box.shape); }
  void get(View& view) { (*this)(view.box, view.offset, view.strides, view.dtype); }
  std::size_t get_count();

  std::string_view rest_;
};

template <class... Values>
std::string to_wire(const Values&... values) {
  return WireWriter()(values...).take();
}

template <class T>
T from_wire(std::string_view bytes) {
  T value{};
  WireReader reader(bytes);
  reader(value);
  return value;
}

std::uint64_t hash_bytes(std::string_view bytes);

}  // namespace tpload
