#include "device/cast.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tpload {
namespace {

using std::uint16_t;
using std::uint32_t;

constexpr uint32_t kMagnitude = 0x7fffffff;
constexpr uint32_t kInfinity = 0x7f800000;

/// The least fp32 magnitude that rounds to infinity in a narrower dtype.
constexpr uint32_t overflow_bits(DType to) {
  return to == DType::float16 ? 0x477ff000 : to == DType::bfloat16 ? 0x7f7f8000 : kInfinity;
}

/// NaN payloads are not kept. These are the ones that torch's vector kernels give.
constexpr uint16_t bfloat16_nan(DType from) { return from == DType::float32 ? 0xffff : 0x7fc0; }

template <class T>
T load(const std::byte* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
void store(std::byte* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

uint32_t widen_half(uint32_t half) {
  const uint32_t sign = (half & 0x8000U) << 16U;
  const uint32_t rest = half & 0x7fffU;
  if (rest >= 0x7c00) return sign | kInfinity | rest << 13U | (rest > 0x7c00 ? 0x400000U : 0U);
  if (rest < 0x400) return sign | std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return sign | ((rest << 13U) + (112U << 23U));
}

uint32_t shift_to_nearest_even(uint32_t value, uint32_t shift) {
  return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1U)) >> shift;
}

uint16_t narrow_to_half(uint32_t bits) {
  const uint32_t magnitude = bits & kMagnitude;
  const uint32_t exponent = magnitude >> 23U;
  uint32_t half = 0;
  if (magnitude > kInfinity) {
    half = 0x7e00U | (magnitude >> 13U & 0x3ffU);
  } else if (magnitude >= overflow_bits(DType::float16)) {
    half = 0x7c00;
  } else if (exponent > 112) {
    half = shift_to_nearest_even(magnitude - (112U << 23U), 13);
  } else if (exponent > 100) {
    half = shift_to_nearest_even((magnitude & 0x7fffffU) | 0x800000U, 126 - exponent);
  }
  return static_cast<uint16_t>((bits >> 16U & 0x8000U) | half);
}

/// On the way to 16 bits, torch used to round twice and now rounds once. Rounding to odd first
/// makes the second rounding give what a single one would.
uint32_t narrow_double(double value, DType to) {
  const auto nearest = static_cast<float>(value);
  auto bits = std::bit_cast<uint32_t>(nearest);
  if (!TPLOAD_FP64_ROUNDS_ONCE || to == DType::float32 || std::isnan(value) || nearest == value) {
    return bits;
  }
  if (std::abs(nearest) > std::abs(value)) --bits;
  return bits | 1U;
}

template <DType From, DType To>
bool cast_one(const std::byte* source, std::byte* target) {
  uint32_t bits = 0;
  bool was_finite = true;
  if constexpr (From == DType::float64) {
    was_finite = std::isfinite(load<double>(source));
    bits = narrow_double(load<double>(source), To);
  } else {
    bits = From == DType::float32    ? load<uint32_t>(source)
           : From == DType::bfloat16 ? uint32_t{load<uint16_t>(source)} << 16U
                                     : widen_half(load<uint16_t>(source));
    was_finite = (bits & kMagnitude) < kInfinity;
  }
  if constexpr (To == DType::float64) {
    store<double>(target, std::bit_cast<float>(bits));
  } else if constexpr (To == DType::float32) {
    store(target, bits);
  } else if constexpr (To == DType::float16) {
    store(target, narrow_to_half(bits));
  } else {
    const bool nan = (bits & kMagnitude) > kInfinity;
    store(target,
          nan ? bfloat16_nan(From) : static_cast<uint16_t>(shift_to_nearest_even(bits, 16)));
  }
  return !was_finite || (bits & kMagnitude) < overflow_bits(To);
}

template <DType From, DType To>
bool cast_each(const std::byte* source, std::byte* target, int64_t count) {
  bool finite = true;
  for (int64_t i = 0; i < count; ++i) {
    finite &= cast_one<From, To>(source + i * width(From), target + i * width(To));
  }
  return finite;
}

#if defined(__x86_64__)

bool has_vector_casts() {
  static const bool present = __builtin_cpu_supports("avx2");  // F16C is older.
  return present;
}

/// A cast's target is fresh memory, and the processor's own prefetching does not keep up with it.
void prefetch_for_writing(const std::byte* target) {
  constexpr int64_t kAhead = 2048;
  __builtin_prefetch(target + kAhead, 1);
}

/// Eight elements at a time, through fp32.
template <DType From, DType To>
__attribute__((target("avx2,f16c"))) bool cast_vectors(const std::byte* source, std::byte* target,
                                                       int64_t count) {
  const __m256i magnitude_mask = _mm256_set1_epi32(kMagnitude);
  const __m256i infinity = _mm256_set1_epi32(kInfinity);
  __m256i largest_finite = _mm256_setzero_si256();
  for (; count >= 8; count -= 8, source += 8 * width(From), target += 8 * width(To)) {
    prefetch_for_writing(target);
    __m256i bits;
    if constexpr (From == DType::float32) {
      bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
    } else {
      const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
      bits = From == DType::float16 ? _mm256_castps_si256(_mm256_cvtph_ps(narrow))
                                    : _mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16);
    }
    const __m256i magnitude = _mm256_and_si256(bits, magnitude_mask);
    if constexpr (can_overflow(From, To)) {
      const __m256i finite = _mm256_and_si256(magnitude, _mm256_cmpgt_epi32(infinity, magnitude));
      largest_finite = _mm256_max_epi32(largest_finite, finite);
    }
    if constexpr (To == DType::float32) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), bits);
    } else if constexpr (To == DType::float16) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                       _mm256_cvtps_ph(_mm256_castsi256_ps(bits), _MM_FROUND_TO_NEAREST_INT));
    } else {
      const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
      const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
      const __m256i rounded = _mm256_blendv_epi8(
          _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16),
          _mm256_set1_epi32(bfloat16_nan(From)), _mm256_cmpgt_epi32(magnitude, infinity));
      _mm_storeu_si128(
          reinterpret_cast<__m128i*>(target),
          _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
    }
  }
  const __m256i too_large =
      _mm256_cmpgt_epi32(largest_finite, _mm256_set1_epi32(overflow_bits(To) - 1));
  const bool finite = _mm256_movemask_epi8(too_large) == 0;
  return cast_each<From, To>(source, target, count) && finite;
}

/// The commonest cast, in fewer instructions: it looks for overflows before it widens.
template <>
__attribute__((target("avx2,f16c"))) bool cast_vectors<DType::bfloat16, DType::float16>(
    const std::byte* source, std::byte* target, int64_t count) {
  // With one more in the exponent, infinities and NaNs turn negative.
  constexpr std::int16_t kExponentUnit = 0x80;
  constexpr std::int16_t kLargestThatFits = overflow_bits(DType::float16) >> 16U;
  const __m256i zero = _mm256_setzero_si256();
  __m256i largest = zero;
  for (; count >= 16; count -= 16, source += sizeof(__m256i), target += sizeof(__m256i)) {
    prefetch_for_writing(target);
    const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
    const __m256i magnitude = _mm256_and_si256(narrow, _mm256_set1_epi16(kMagnitude >> 16U));
    largest =
        _mm256_max_epi16(largest, _mm256_add_epi16(magnitude, _mm256_set1_epi16(kExponentUnit)));
    // Unpacking stays within each half of a register, so the quarters change places first.
    const __m256i dealt = _mm256_permute4x64_epi64(narrow, _MM_SHUFFLE(3, 1, 2, 0));
    const __m256 first = _mm256_castsi256_ps(_mm256_unpacklo_epi16(zero, dealt));
    const __m256 second = _mm256_castsi256_ps(_mm256_unpackhi_epi16(zero, dealt));
    auto* halves = reinterpret_cast<__m128i*>(target);
    _mm_storeu_si128(halves, _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
  }
  const __m256i too_large =
      _mm256_cmpgt_epi16(largest, _mm256_set1_epi16(kLargestThatFits + kExponentUnit));
  const bool finite = _mm256_movemask_epi8(too_large) == 0;
  return cast_each<DType::bfloat16, DType::float16>(source, target, count) && finite;
}

#endif

template <DType Value>
using DTypeConstant = std::integral_constant<DType, Value>;

template <class Visit>
bool with_castable(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::float16:
      return visit(DTypeConstant<DType::float16>());
    case DType::bfloat16:
      return visit(DTypeConstant<DType::bfloat16>());
    case DType::float32:
      return visit(DTypeConstant<DType::float32>());
    default:
      return visit(DTypeConstant<DType::float64>());
  }
}

template <bool Vectors>
bool dispatch_cast(DType from, const std::byte* source, DType to, std::byte* target,
                   int64_t count) {
  return with_castable(from, [&]<DType From>(DTypeConstant<From>) {
    return with_castable(to, [&]<DType To>(DTypeConstant<To>) {
#if defined(__x86_64__)
      if constexpr (Vectors && From != DType::float64 && To != DType::float64) {
        if (has_vector_casts()) return cast_vectors<From, To>(source, target, count);
      }
#endif
      return cast_each<From, To>(source, target, count);
    });
  });
}

}  // namespace

bool cast_run(DType from, const std::byte* source, DType to, std::byte* target, int64_t count) {
  return dispatch_cast<true>(from, source, to, target, count);
}

bool cast_run_portably(DType from, const std::byte* source, DType to, std::byte* target,
                       int64_t count) {
  return dispatch_cast<false>(from, source, to, target, count);
}

}  // namespace tpload
