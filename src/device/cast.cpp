#include "device/cast.h"

#include <atomic>
#include <cstring>

#include "device/cast_element.h"

// Highway compiles this file once for each target. Its older x86 targets truncate on the way to
// fp16. AVX-512 gains a few percent; its later variants add nothing that a cast uses.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "device/cast.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tpload::HWY_NAMESPACE {
namespace {

template <DType From, DType To>
bool cast_each(const std::byte* source, std::byte* target, int64_t count) {
  const bool rounds_once = From == DType::float64 && fp64_rounds_once();
  bool finite = true;
  for (int64_t i = 0; i < count; ++i) {
    BitsOf<From> value = 0;
    std::memcpy(&value, source + i * width(From), sizeof value);
    const BitsOf<To> cast = cast_element<From, To>(value, rounds_once, finite);
    std::memcpy(target + i * width(To), &cast, sizeof cast);
  }
  return finite;
}

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_NEON

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<int32_t> kWords;
constexpr hn::ScalableTag<float> kFloats;
constexpr hn::Rebind<std::uint16_t, decltype(kWords)> kShorts;
constexpr hn::Rebind<hwy::float16_t, decltype(kWords)> kHalves;
constexpr int64_t kLanes = hn::MaxLanes(kWords);
using Words = hn::Vec<decltype(kWords)>;

// As bytes, since the pointers need no alignment.
template <class Tag>
hn::Vec<Tag> load(Tag tag, const std::byte* source) {
  const hn::Repartition<std::uint8_t, Tag> bytes;
  return hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(source)));
}

template <class Tag>
void store(hn::Vec<Tag> values, Tag /*tag*/, std::byte* target) {
  const hn::Repartition<std::uint8_t, Tag> bytes;
  hn::StoreU(hn::BitCast(bytes, values), bytes, reinterpret_cast<std::uint8_t*>(target));
}

template <DType From>
Words load_as_fp32(const std::byte* source) {
  if (From == DType::float32) return load(kWords, source);
  if (From == DType::bfloat16)
    return hn::ShiftLeft<16>(hn::PromoteTo(kWords, load(kShorts, source)));
  return hn::BitCast(kWords, hn::PromoteTo(kFloats, load(kHalves, source)));
}

/// In the upper half of each word. Highway's own cast truncates in some versions.
template <DType From>
Words round_to_bfloat16(Words bits) {
  const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  const Words magnitude = hn::And(bits, hn::Set(kWords, fp32::kMagnitude));
  return hn::IfThenElse(hn::Gt(magnitude, hn::Set(kWords, fp32::kInfinity)),
                        hn::Set(kWords, fp32::bfloat16_nan(From) << 16),
                        hn::Add(bits, hn::Add(odd, hn::Set(kWords, 0x7fff))));
}

template <DType From, DType To>
HWY_INLINE void store_from_fp32(Words first, Words second, std::byte* target) {
  if constexpr (To == DType::float32) {
    store(first, kWords, target);
    store(second, kWords, target + kLanes * width(To));
  } else if constexpr (To == DType::float16) {
    store(hn::DemoteTo(kHalves, hn::BitCast(kFloats, first)), kHalves, target);
    store(hn::DemoteTo(kHalves, hn::BitCast(kFloats, second)), kHalves,
          target + kLanes * width(To));
  } else {
    const hn::ScalableTag<std::uint16_t> both;
    store(hn::ConcatOdd(both, hn::BitCast(both, round_to_bfloat16<From>(second)),
                        hn::BitCast(both, round_to_bfloat16<From>(first))),
          both, target);
  }
}

/// Casts through fp32, and looks for overflows among the stored bits, of which more fit a vector.
template <DType From, DType To>
bool cast_many(const std::byte* source, std::byte* target,
               int64_t count) requires(From != DType::float64 && To != DType::float64) {
  using Stored = std::make_signed_t<BitsOf<From>>;
  constexpr int kDropped = 32 - 8 * width(From);
  // With one more in the exponent, infinities and NaNs turn negative.
  constexpr Stored kExponentUnit = (fp32::kFraction + 1) >> kDropped;
  constexpr auto kLargestThatFits = ((fp32::overflow_bits(To) - 1) >> kDropped) + kExponentUnit;
  constexpr hn::ScalableTag<Stored> kStored;
  auto largest = hn::Zero(kStored);
  const auto look_at = [&](const std::byte* values) HWY_ATTR {
    const auto magnitude =
        hn::And(load(kStored, values), hn::Set(kStored, fp32::kMagnitude >> kDropped));
    largest = hn::Max(largest, hn::Add(magnitude, hn::Set(kStored, kExponentUnit)));
  };
  for (; count >= 2 * kLanes; count -= 2 * kLanes) {
    // The target is fresh memory, and the processor's own prefetching does not keep up with it.
    __builtin_prefetch(target + 2048, 1);
    const std::byte* second = source + kLanes * width(From);
    if (can_overflow(From, To)) look_at(source);
    if (can_overflow(From, To) && From == DType::float32) look_at(second);
    store_from_fp32<From, To>(load_as_fp32<From>(source), load_as_fp32<From>(second), target);
    source += 2 * kLanes * width(From);
    target += 2 * kLanes * width(To);
  }
  const bool finite = hn::AllFalse(kStored, hn::Gt(largest, hn::Set(kStored, kLargestThatFits)));
  return cast_each<From, To>(source, target, count) && finite;
}

#endif

template <DType From, DType To>
bool cast_many(const std::byte* source, std::byte* target, int64_t count) {
  return cast_each<From, To>(source, target, count);
}

bool cast_any(DType from, const std::byte* source, DType to, std::byte* target, int64_t count) {
  return with_castable(from, [&]<DType From>(DTypeConstant<From>) {
    return with_castable(to, [&]<DType To>(DTypeConstant<To>) {
      return cast_many<From, To>(source, target, count);
    });
  });
}

}  // namespace
}  // namespace tpload::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tpload {
namespace {

std::atomic<bool> torch_rounds_once = true;

}  // namespace

HWY_EXPORT(cast_any);

bool fp64_rounds_once() { return torch_rounds_once; }

void set_fp64_rounds_once(bool once) { torch_rounds_once = once; }

bool cast_run(DType from, const std::byte* source, DType to, std::byte* target, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(cast_any)(from, source, to, target, count);
}

}  // namespace tpload
#endif
