#include "core/box.h"

#include <ostream>

#include "core/errors.h"

namespace tpload {

Dims::Dims(std::initializer_list<int64_t> values) {
  for (const int64_t value : values) push_back(value);
}

Dims Dims::zeros(int count) {
  Dims dims;
  while (dims.size() < count) dims.push_back(0);
  return dims;
}

void Dims::push_back(int64_t value) {
  if (size_ == kMost) throw failure("more than ", kMost, " axes, which is tpload's limit");
  values_[size_++] = value;
}

bool Box::contains(const Box& inner) const {
  if (inner.ndim() != ndim() || inner.origin.size() != ndim()) return false;
  for (int axis = 0; axis < ndim(); ++axis) {
    const Range outer = along(axis);
    const Range range = inner.along(axis);
    if (range.begin < outer.begin || range.end > outer.end) return false;
  }
  return true;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box common = a;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    const int64_t begin = std::max(a.origin[axis], b.origin[axis]);
    const int64_t end = std::min(a.along(axis).end, b.along(axis).end);
    if (begin >= end) return std::nullopt;
    common.origin[axis] = begin;
    common.shape[axis] = end - begin;
  }
  return common;
}

Dims translated(const Dims& point, const Dims& from, const Dims& to) {
  Dims moved = point;
  for (int axis = 0; axis < point.size(); ++axis) moved[axis] += to[axis] - from[axis];
  return moved;
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  return out << '[' << join(dims) << ']';
}

std::ostream& operator<<(std::ostream& out, const Box& box) {
  out << '[';
  for (int axis = 0; axis < box.ndim(); ++axis) {
    out << (axis == 0 ? "" : ", ") << box.origin[axis] << ':' << box.along(axis).end;
  }
  return out << ']';
}

}  // namespace tpload
