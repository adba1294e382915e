#pragma once

#include <string>

#include "core/view.h"

namespace tpload {

/// A sum, modulo 2^64, of terms that each depend on some bytes and on their position. So the
/// digests of disjoint parts add up to that of the whole, wherever it was cut, and zeros add
/// nothing. docs/saved-format.md specifies it.
using Digest = std::uint64_t;

/// Of bytes that lie `position` bytes into the whole.
Digest digest_bytes(const std::byte* data, int64_t bytes, int64_t position);
Digest digest_bytes(std::string_view text, int64_t position);

/// Of host memory. `positions` has its shape, and an offset and strides that count elements.
Digest digest_elements(const Memory& memory, const View& positions);

/// Of host memory that holds a box of a row-major tensor of this shape.
Digest digest_box(const Memory& memory, const Dims& whole_shape);

/// Sixteen lower-case hexadecimal digits.
std::string digest_text(Digest digest);

}  // namespace tpload
