#pragma once

#include <cstddef>

#include "core/arithmetic.h"

namespace tpload {

// Zip's CRC-32, for data that arrives in any order: it is `crc32_of_zeros` of the whole length,
// XORed with the term of each part.

std::uint32_t crc32_of_zeros(int64_t bytes);
std::uint32_t crc32_term(const std::byte* data, int64_t bytes, int64_t bytes_after);

}  // namespace tpload
