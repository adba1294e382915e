#pragma once

#include "core/view.h"

namespace tpload {

/// Strides are in bytes.
struct CopyAxis {
  int64_t extent = 1;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
};

/// A copy's axes, outermost first, with neighbours merged wherever both sides allow it. There is
/// at least one.
struct CopyLoops {
  std::array<CopyAxis, Dims::kMost> axes;
  int count = 0;

  CopyLoops() = default;
  CopyLoops(const View& from, const View& to) {
    for (int axis = 0; axis < from.box.ndim(); ++axis) {
      const CopyAxis next{from.box.shape[axis], from.strides[axis], to.strides[axis]};
      if (next.extent == 1) continue;
      if (count > 0 && axes[count - 1].from_stride == next.from_stride * next.extent &&
          axes[count - 1].to_stride == next.to_stride * next.extent) {
        axes[count - 1] = {axes[count - 1].extent * next.extent, next.from_stride, next.to_stride};
      } else {
        axes[count++] = next;
      }
    }
    if (count == 0) axes[count++] = {1, width(from.dtype), width(to.dtype)};
  }
};

}  // namespace tpload
