#pragma once

#include <cstddef>
#include <functional>

#include "core/box.h"
#include "core/dtype.h"

namespace tpload {

/// Where the elements of a box lie in a run of bytes: a file or a buffer.
struct View {
  Box box;             ///< In the tensor's coordinates.
  int64_t offset = 0;  ///< Of the element at `box.origin`, in bytes.
  Dims strides;        ///< In bytes; never negative.
  DType dtype = DType::uint8;

  /// Row-major, with no gaps.
  static View dense(const Box& box, DType dtype, int64_t offset = 0);

  /// The same bytes for a part of the box.
  View narrowed(const Box& inner) const;

  /// The same bytes under other coordinates.
  View moved_to(const Dims& origin) const { return {{origin, box.shape}, offset, strides, dtype}; }

  int64_t bytes() const { return box.elements() * width(dtype); }

  /// From the first byte to past the last, gaps included.
  int64_t span() const;
  Range byte_range() const { return {offset, offset + span()}; }

  /// The length of each unbroken run of bytes, in whatever order the axes are stored.
  int64_t run() const;

  bool is_dense() const;
  bool operator==(const View&) const = default;
};

/// A view of memory, on the host or on a device.
struct Memory {
  std::byte* base = nullptr;
  View view;

  std::byte* data() const { return base + view.offset; }
  Memory narrowed(const Box& inner) const { return {base, view.narrowed(inner)}; }
};

/// The bytes of a tensor whose shape came from a file. Throws on a negative extent or an overflow.
int64_t checked_bytes(const Dims& shape, DType dtype);

/// Cuts a view, in storage order, into parts whose bytes and span are each at most `limit`, or one
/// element if that is more.
void for_each_window(const View& view, int64_t limit,
                     const std::function<void(const View&)>& visit);

}  // namespace tpload
