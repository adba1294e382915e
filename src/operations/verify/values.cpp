#include "operations/verify/values.h"

#include <array>
#include <cmath>
#include <cstring>

#include "device/cast.h"

namespace tpload {
namespace {

/// An element is not finite if its bits under `mask` lie in [least, most]; `least` itself stands
/// for infinity in a dtype that has one.
template <class Bits>
struct Specials {
  Bits mask;
  Bits least;
  Bits most;
  bool has_infinity;
};

/// Calls `visit(is_infinite)` for each one that is not finite.
template <class Bits, class Visit>
void scan_specials(const Memory& band, Specials<Bits> specials, const Visit& visit) {
  // A loop of fixed length without branches is one that compilers vectorise.
  constexpr int64_t kGroup = 64;
  constexpr int64_t kWidth = sizeof(Bits);
  const std::byte* const data = band.data();
  const auto masked = [&](int64_t index) {
    Bits bits = 0;
    std::memcpy(&bits, data + index * kWidth, kWidth);
    return static_cast<Bits>(bits & specials.mask);
  };
  const auto is_special = [&](Bits bits) {
    return static_cast<Bits>(bits - specials.least) <=
           static_cast<Bits>(specials.most - specials.least);
  };
  const int64_t count = band.view.bytes() / kWidth;
  for (int64_t first = 0; first < count; first += kGroup) {
    if (first + kGroup <= count) {
      Bits any = 0;
      for (int64_t i = 0; i < kGroup; ++i) any |= is_special(masked(first + i));
      if (any == 0) continue;
    }
    for (int64_t i = first; i < std::min(first + kGroup, count); ++i) {
      if (is_special(masked(i))) visit(specials.has_infinity && masked(i) == specials.least);
    }
  }
}

template <class Visit>
void for_each_non_finite(const Memory& band, const Visit& visit) {
  constexpr std::uint64_t kMagnitude64 = ~std::uint64_t{0} >> 1;
  switch (band.view.dtype) {
    case DType::float16:
      return scan_specials<std::uint16_t>(band, {0x7fff, 0x7c00, 0x7fff, true}, visit);
    case DType::bfloat16:
      return scan_specials<std::uint16_t>(band, {0x7fff, 0x7f80, 0x7fff, true}, visit);
    case DType::float32:
    case DType::complex64:
      return scan_specials<std::uint32_t>(band, {0x7fffffff, 0x7f800000, 0x7fffffff, true}, visit);
    case DType::float64:
      return scan_specials<std::uint64_t>(
          band, {kMagnitude64, std::uint64_t{0x7ff} << 52, kMagnitude64, true}, visit);
    case DType::float8_e4m3fn:
      return scan_specials<std::uint8_t>(band, {0x7f, 0x7f, 0x7f, false}, visit);
    case DType::float8_e5m2:
      return scan_specials<std::uint8_t>(band, {0x7f, 0x7c, 0x7f, true}, visit);
    case DType::float8_e4m3fnuz:
    case DType::float8_e5m2fnuz:
      return scan_specials<std::uint8_t>(band, {0xff, 0x80, 0x80, false}, visit);
    case DType::float8_e8m0fnu:
      return scan_specials<std::uint8_t>(band, {0xff, 0xff, 0xff, false}, visit);
    default:
      return;
  }
}

constexpr int64_t kValuesAtOnce = 512;
using Values = std::array<double, kValuesAtOnce>;

template <class Number>
bool widen_numbers(const std::byte* data, int64_t count, Values& values) {
  for (int64_t i = 0; i < count; ++i) {
    Number number{};
    std::memcpy(&number, data + i * sizeof number, sizeof number);
    values[i] = static_cast<double>(number);
  }
  return true;
}

/// False for a dtype whose elements are no plain numbers.
bool widen_values(DType dtype, const std::byte* data, int64_t count, Values& values) {
  switch (dtype) {
    case DType::float16:
    case DType::bfloat16:
    case DType::float32:
      return cast_run(dtype, data, DType::float64, reinterpret_cast<std::byte*>(values.data()),
                      count);
    case DType::float64:
      return widen_numbers<double>(data, count, values);
    case DType::boolean:
    case DType::uint8:
      return widen_numbers<std::uint8_t>(data, count, values);
    case DType::int8:
      return widen_numbers<std::int8_t>(data, count, values);
    case DType::int16:
      return widen_numbers<std::int16_t>(data, count, values);
    case DType::int32:
      return widen_numbers<std::int32_t>(data, count, values);
    case DType::int64:
      return widen_numbers<std::int64_t>(data, count, values);
    default:
      return false;
  }
}

Difference compare_run(DType a_dtype, const std::byte* a, DType b_dtype, const std::byte* b,
                       int64_t count) {
  const int64_t element = width(a_dtype);
  const bool by_bits = a_dtype == b_dtype;
  if (by_bits && std::memcmp(a, b, count * element) == 0) return {};
  Values ours{};
  Values theirs{};
  const bool measured =
      widen_values(a_dtype, a, count, ours) && widen_values(b_dtype, b, count, theirs);
  Difference difference;
  for (int64_t i = 0; i < count; ++i) {
    const bool same = by_bits ? std::memcmp(a + i * element, b + i * element, element) == 0
                              : measured && (ours[i] == theirs[i] ||
                                             (std::isnan(ours[i]) && std::isnan(theirs[i])));
    if (same) continue;
    const double distance = std::abs(ours[i] - theirs[i]);
    difference += {1, measured && std::isfinite(distance) ? distance : -1};
  }
  return difference;
}

}  // namespace

NonFinite count_non_finite(const Memory& band) {
  NonFinite count;
  for_each_non_finite(band, [&](bool infinite) { ++(infinite ? count.infinities : count.nans); });
  return count;
}

std::vector<Range> zero_runs(const Memory& band, int64_t shortest) {
  const std::byte* data = band.data();
  const int64_t size = band.view.bytes();
  std::vector<Range> runs;
  // Any run that is long enough holds one of the probed bytes; the last byte is probed too.
  for (int64_t probe = 0; probe < size;) {
    Range run{probe, probe};
    while (run.end < size && data[run.end] == std::byte{0}) ++run.end;
    if (run.size() > 0) {
      while (run.begin > 0 && data[run.begin - 1] == std::byte{0}) --run.begin;
      if (run.size() >= shortest || run.begin == 0 || run.end == size) runs.push_back(run);
    }
    if (run.end >= size - 1) break;
    probe = std::min(run.end + shortest, size - 1);
  }
  return runs;
}

Difference compare_bands(const Memory& a, const Memory& b) {
  const int64_t elements = a.view.box.elements();
  Difference difference;
  for (int64_t done = 0; done < elements; done += kValuesAtOnce) {
    difference += compare_run(a.view.dtype, a.data() + done * width(a.view.dtype), b.view.dtype,
                              b.data() + done * width(b.view.dtype),
                              std::min(kValuesAtOnce, elements - done));
  }
  return difference;
}

}  // namespace tpload
