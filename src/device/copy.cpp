#include "device/copy.h"

#include <cstring>

#include "device/cast.h"

namespace tpload {
namespace {

/// `axis` is a copy, since one behind a reference would be read again after every store.
template <std::size_t Width>
void copy_spaced(const std::byte* source, std::byte* target, CopyAxis axis) {
  for (int64_t i = 0; i < axis.extent; ++i) {
    std::memcpy(target + i * axis.to_stride, source + i * axis.from_stride, Width);
  }
}

/// Narrow columns, for which a call to memcpy would cost more than the copy.
constexpr int64_t kLongestShortRow = 512;
constexpr int64_t kRowStep = 16;

void copy_short_rows(const std::byte* source, std::byte* target, CopyAxis rows, int64_t bytes) {
  for (int64_t row = 0; row < rows.extent; ++row) {
    for (int64_t at = 0; at < bytes - kRowStep; at += kRowStep)
      std::memcpy(target + at, source + at, kRowStep);
    std::memcpy(target + bytes - kRowStep, source + bytes - kRowStep, kRowStep);
    source += rows.from_stride;
    target += rows.to_stride;
  }
}

constexpr int64_t kBatch = 512;
using Batch = std::array<std::byte, kBatch * sizeof(double)>;

bool cast_line(DType from, const std::byte* source, DType to, std::byte* target,
               const CopyAxis& axis) {
  if (axis.from_stride == width(from) && axis.to_stride == width(to)) {
    return cast_run(from, source, to, target, axis.extent);
  }
  Batch packed;
  Batch cast;
  bool finite = true;
  for (int64_t done = 0; done < axis.extent; done += kBatch) {
    const int64_t count = std::min(kBatch, axis.extent - done);
    copy_line(source + done * axis.from_stride, packed.data(),
              {count, axis.from_stride, width(from)}, width(from));
    finite &= cast_run(from, packed.data(), to, cast.data(), count);
    copy_line(cast.data(), target + done * axis.to_stride, {count, width(to), axis.to_stride},
              width(to));
  }
  return finite;
}

bool copy_axis(const CopyLoops& loops, int depth, DType from, const std::byte* source, DType to,
               std::byte* target) {
  const CopyAxis& axis = loops.axes[depth];
  if (depth + 1 == loops.count) {
    if (from != to) return cast_line(from, source, to, target, axis);
    copy_line(source, target, axis, width(from));
    return true;
  }
  if (depth + 2 == loops.count && from == to) {
    const CopyAxis& row = loops.axes[depth + 1];
    const int64_t bytes = row.extent * width(from);
    if (row.from_stride == width(from) && row.to_stride == width(from) && bytes >= kRowStep &&
        bytes <= kLongestShortRow) {
      copy_short_rows(source, target, axis, bytes);
      return true;
    }
  }
  bool finite = true;
  for (int64_t i = 0; i < axis.extent; ++i) {
    finite &= copy_axis(loops, depth + 1, from, source + i * axis.from_stride, to,
                        target + i * axis.to_stride);
  }
  return finite;
}

}  // namespace

void copy_line(const std::byte* source, std::byte* target, const CopyAxis& axis, int64_t element) {
  if (axis.from_stride == element && axis.to_stride == element) {
    std::memcpy(target, source, axis.extent * element);
  } else if (element == 1) {
    copy_spaced<1>(source, target, axis);
  } else if (element == 2) {
    copy_spaced<2>(source, target, axis);
  } else if (element == 4) {
    copy_spaced<4>(source, target, axis);
  } else {
    copy_spaced<8>(source, target, axis);
  }
}

bool copy_elements(const Memory& from, const Memory& to) {
  if (from.view.box.elements() == 0) return true;
  return copy_axis(CopyLoops(from.view, to.view), 0, from.view.dtype, from.data(), to.view.dtype,
                   to.data());
}

Error overflow_error(const std::string& tensor, DType to) {
  return failure("tensor ", in_quotes(tensor), " holds a value too large for ", to,
                 ", which would become infinite; keep its module wider with --keep-fp32",
                 to == DType::float16 ? ", load with --dtype bf16" : "",
                 ", or accept that with --allow-overflow");
}

}  // namespace tpload
