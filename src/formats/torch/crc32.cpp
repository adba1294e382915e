#include "formats/torch/crc32.h"

#include <zlib.h>

namespace tpload {
namespace {

/// zlib inverts the remainder on the way in and out, so starting from this starts from zero.
constexpr std::uint32_t kAllOnes = 0xffffffff;

std::uint32_t followed_by_zeros(std::uint32_t remainder, int64_t bytes) {
  return crc32_combine(remainder, 0, bytes);
}

}  // namespace

std::uint32_t crc32_of_zeros(int64_t bytes) { return ~followed_by_zeros(kAllOnes, bytes); }

std::uint32_t crc32_term(const std::byte* data, int64_t bytes, int64_t bytes_after) {
  if (bytes == 0) return 0;  // To zlib, a null `data` asks for the initial value.
  const std::uint32_t inverted = crc32_z(kAllOnes, reinterpret_cast<const Bytef*>(data), bytes);
  return followed_by_zeros(~inverted, bytes_after);
}

}  // namespace tpload
