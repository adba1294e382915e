#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <iosfwd>
#include <optional>

#include "core/arithmetic.h"

namespace tpload {

/// One number per axis, held inline: plans make millions of these.
class Dims {
 public:
  static constexpr int kMost = 8;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values);
  static Dims zeros(int count);

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }

  /// Throws past `kMost` axes.
  void push_back(int64_t value);

  /// A copy with one value replaced.
  Dims with(int axis, int64_t value) const {
    Dims copy = *this;
    copy[axis] = value;
    return copy;
  }

  int64_t product() const {
    int64_t result = 1;
    for (const int64_t value : *this) result *= value;
    return result;
  }

  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  bool operator<(const Dims& other) const {
    return std::lexicographical_compare(begin(), end(), other.begin(), other.end());
  }

 private:
  std::array<int64_t, kMost> values_{};
  int size_ = 0;
};

inline Dims without_first(const Dims& dims) {
  Dims rest;
  for (int axis = 1; axis < dims.size(); ++axis) rest.push_back(dims[axis]);
  return rest;
}

/// The elements [origin, origin + shape) of a tensor. With no axes, it is a scalar's one element.
struct Box {
  Dims origin;
  Dims shape;

  static Box whole(const Dims& shape) { return {Dims::zeros(shape.size()), shape}; }

  int ndim() const { return shape.size(); }
  int64_t elements() const { return shape.product(); }
  Range along(int axis) const { return {origin[axis], origin[axis] + shape[axis]}; }

  /// A copy that covers `range` on one axis.
  Box with(int axis, Range range) const {
    return {origin.with(axis, range.begin), shape.with(axis, range.size())};
  }

  bool contains(const Box& inner) const;
  bool operator==(const Box&) const = default;
};

/// The elements in both boxes, if there are any. Requires equal ndim.
std::optional<Box> intersect(const Box& a, const Box& b);

/// Where `point` lands when `from` is moved to `to`.
Dims translated(const Dims& point, const Dims& from, const Dims& to);

std::ostream& operator<<(std::ostream& out, const Dims& dims);
std::ostream& operator<<(std::ostream& out, const Box& box);

}  // namespace tpload
