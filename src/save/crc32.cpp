#include "save/crc32.h"

#include <array>
#include <cstring>

namespace tpload {
namespace {

// Polynomials over GF(2), modulo zip's. The highest bit is the coefficient of x^0.
using Polynomial = std::uint32_t;

constexpr Polynomial times_x(Polynomial value) {
  return (value >> 1) ^ ((value & 1) != 0 ? 0xedb88320 : 0);
}

constexpr Polynomial product(Polynomial a, Polynomial b) {
  Polynomial result = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) result ^= (a >> 31) * b;
  return result;
}

Polynomial followed_by_zeros(Polynomial value, int64_t bytes) {
  for (Polynomial power = 0x80000000 >> 8; bytes > 0; bytes /= 2, power = product(power, power)) {
    if (bytes % 2 == 1) value = product(value, power);
  }
  return value;
}

constexpr int kCrcStep = 16;

/// [k][byte] is the remainder of that byte followed by k zeros.
constexpr auto kRemainders = [] {
  std::array<std::array<Polynomial, 256>, kCrcStep> tables{};
  for (Polynomial byte = 0; byte < 256; ++byte) {
    Polynomial value = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) value = times_x(value);
      table[byte] = value;
    }
  }
  return tables;
}();

}  // namespace

std::uint32_t crc32_of_zeros(int64_t bytes) { return ~followed_by_zeros(0xffffffff, bytes); }

std::uint32_t crc32_term(const std::byte* data, int64_t bytes, int64_t bytes_after) {
  Polynomial remainder = 0;
  int64_t done = 0;
  for (; done + kCrcStep <= bytes; done += kCrcStep) {
    std::array<std::uint64_t, 2> words{};
    std::memcpy(words.data(), data + done, kCrcStep);
    words[0] ^= remainder;
    remainder = 0;
#pragma GCC unroll 16
    for (int i = kCrcStep - 1; i >= 0; --i)
      remainder ^= kRemainders[kCrcStep - 1 - i][(words[i / 8] >> (i % 8 * 8)) & 0xff];
  }
  for (; done < bytes; ++done) {
    remainder = (remainder >> 8) ^
                kRemainders[0][(remainder ^ std::to_integer<Polynomial>(data[done])) & 0xff];
  }
  return followed_by_zeros(remainder, bytes_after);
}

}  // namespace tpload
