#pragma once

#include "core/view.h"

namespace tpload {

/// Strides are in bytes.
struct CopyAxis {
  int64_t extent = 1;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
};

/// A copy's axes, outermost first, with neighbours merged wherever both sides allow it. Two
/// views give at least one.
struct CopyLoops {
  std::array<CopyAxis, Dims::kMost> axes;
  int count = 0;

  CopyLoops() = default;
  CopyLoops(const View& from, const View& to) {
    for (int axis = 0; axis < from.box.ndim(); ++axis)
      append({from.box.shape[axis], from.strides[axis], to.strides[axis]});
    if (count == 0) axes[count++] = {1, width(from.dtype), width(to.dtype)};
  }

  void append(CopyAxis inner) {
    if (inner.extent == 1) return;
    if (count > 0 && axes[count - 1].from_stride == inner.from_stride * inner.extent &&
        axes[count - 1].to_stride == inner.to_stride * inner.extent) {
      inner.extent *= axes[--count].extent;
    }
    axes[count++] = inner;
  }
};

}  // namespace tpload
