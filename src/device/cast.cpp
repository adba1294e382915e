#include "device/cast.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "device/cast_element.h"

namespace tpload {
namespace {

using fp32::bfloat16_nan;
using fp32::kInfinity;
using fp32::kMagnitude;
using fp32::overflow_bits;

template <DType From, DType To>
bool cast_each(const std::byte* source, std::byte* target, int64_t count) {
  bool finite = true;
  for (int64_t i = 0; i < count; ++i) {
    BitsOf<From> value = 0;
    std::memcpy(&value, source + i * width(From), sizeof value);
    const BitsOf<To> cast = cast_element<From, To>(value, TPLOAD_FP64_ROUNDS_ONCE, finite);
    std::memcpy(target + i * width(To), &cast, sizeof cast);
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

bool fp64_rounds_once() { return TPLOAD_FP64_ROUNDS_ONCE; }

bool cast_run(DType from, const std::byte* source, DType to, std::byte* target, int64_t count) {
  return dispatch_cast<true>(from, source, to, target, count);
}

bool cast_run_portably(DType from, const std::byte* source, DType to, std::byte* target,
                       int64_t count) {
  return dispatch_cast<false>(from, source, to, target, count);
}

}  // namespace tpload
