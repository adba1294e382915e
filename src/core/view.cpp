#include "core/view.h"

#include "core/errors.h"

namespace tpload {

View View::dense(const Box& box, DType dtype, int64_t offset) {
  View view{box, offset, box.shape, dtype};
  int64_t stride = width(dtype);
  for (int axis = box.ndim() - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= box.shape[axis];
  }
  return view;
}

View View::narrowed(const Box& inner) const {
  View part{inner, offset, strides, dtype};
  for (int axis = 0; axis < box.ndim(); ++axis) {
    part.offset += (inner.origin[axis] - box.origin[axis]) * strides[axis];
  }
  return part;
}

int64_t View::span() const {
  int64_t span = width(dtype);
  for (int axis = 0; axis < box.ndim(); ++axis) {
    if (box.shape[axis] == 0) return 0;
    span += (box.shape[axis] - 1) * strides[axis];
  }
  return span;
}

int64_t View::run() const {
  if (box.elements() == 0) return 0;
  int64_t run = width(dtype);
  for (bool grew = true; grew;) {
    grew = false;
    for (int axis = box.ndim() - 1; axis >= 0; --axis) {
      if (box.shape[axis] > 1 && strides[axis] == run) {
        run *= box.shape[axis];
        grew = true;
      }
    }
  }
  return run;
}

bool View::is_dense() const {
  int64_t stride = width(dtype);
  for (int axis = box.ndim() - 1; axis >= 0; --axis) {
    if (box.shape[axis] != 1 && strides[axis] != stride) return false;
    stride *= box.shape[axis];
  }
  return true;
}

int64_t checked_bytes(const Dims& shape, DType dtype) {
  int64_t bound = width(dtype);
  for (const int64_t extent : shape) {
    if (extent < 0) throw failure("shape ", shape, " has a negative extent; the file is damaged");
    // An empty axis must not hide an overflow of the others, which strides would meet.
    bound = checked_multiply(bound, std::max<int64_t>(extent, 1));
  }
  return shape.product() * width(dtype);
}

void for_each_window(const View& view, int64_t limit,
                     const std::function<void(const View&)>& visit) {
  if (view.box.elements() == 0) return;
  if (view.box.elements() == 1 || std::max(view.bytes(), view.span()) <= limit) return visit(view);
  int outer = -1;
  for (int axis = 0; axis < view.box.ndim(); ++axis) {
    if (view.box.shape[axis] > 1 && (outer < 0 || view.strides[axis] > view.strides[outer])) {
      outer = axis;
    }
  }
  const Range all = view.box.along(outer);
  const View slice = view.narrowed(view.box.with(outer, {all.begin, all.begin + 1}));
  int64_t step = limit / slice.bytes();
  if (view.strides[outer] > 0) {
    step = std::min(step, (limit - slice.span()) / view.strides[outer] + 1);
  }
  step = std::max<int64_t>(step, 1);
  for (int64_t begin = all.begin; begin < all.end; begin += step) {
    const Range part{begin, std::min(begin + step, all.end)};
    for_each_window(view.narrowed(view.box.with(outer, part)), limit, visit);
  }
}

}  // namespace tpload
