#include "device/cast.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "device/cast_element.h"

namespace tpload {
namespace {

/// cast_run() by the code that the GPU's kernel runs.
bool cast_one_by_one(DType from, const std::byte* source, DType to, std::byte* target,
                     int64_t count) {
  return with_castable(from, [&]<DType From>(DTypeConstant<From>) {
    return with_castable(to, [&]<DType To>(DTypeConstant<To>) {
      bool finite = true;
      for (int64_t i = 0; i < count; ++i) {
        BitsOf<From> value = 0;
        std::memcpy(&value, source + i * width(From), sizeof value);
        const BitsOf<To> cast = cast_element<From, To>(value, fp64_rounds_once(), finite);
        std::memcpy(target + i * width(To), &cast, sizeof cast);
      }
      return finite;
    });
  });
}

}  // namespace

// The end-to-end tests hold the vector casts to torch's bits; this holds the others to those.
TEST(Cast, PortableCodeGivesTheSameBitsAsVectorCode) {
  constexpr int64_t kCount = 1 << 17;
  std::mt19937 random(1);
  std::vector<std::uint16_t> halves(2 * kCount);
  for (std::size_t i = 0; i < halves.size(); ++i)
    halves[i] = static_cast<std::uint16_t>(i < 65536 ? i : random());
  const auto* source = reinterpret_cast<const std::byte*>(halves.data());
  for (const DType from : {DType::float16, DType::bfloat16, DType::float32}) {
    for (const DType to : {DType::float16, DType::bfloat16, DType::float32}) {
      if (from == to) continue;
      std::vector<std::byte> fast(kCount * width(to));
      std::vector<std::byte> portable(fast.size());
      for (int64_t i = 0; i < kCount; i += 16) {
        ASSERT_EQ(cast_run(from, source + i * width(from), to, &fast[i * width(to)], 16),
                  cast_one_by_one(from, source + i * width(from), to, &portable[i * width(to)], 16))
            << from << " to " << to << " at " << i;
      }
      EXPECT_TRUE(fast == portable) << from << " to " << to;
    }
  }
}

TEST(Cast, EachBfloat16OverflowsHalfAsInThePortableCode) {
  std::vector<std::byte> result(32);
  for (int bits = 0; bits < 65536; ++bits) {
    std::vector<std::uint16_t> values(16, bits % 3 == 0 ? 0x7fc0 : 0);
    values[bits % 16] = static_cast<std::uint16_t>(bits);
    const auto* source = reinterpret_cast<const std::byte*>(values.data());
    ASSERT_EQ(cast_run(DType::bfloat16, source, DType::float16, result.data(), 16),
              cast_one_by_one(DType::bfloat16, source, DType::float16, result.data(), 16))
        << bits;
  }
}

TEST(Cast, OnlyAFiniteValueThatBecomesInfiniteIsAnOverflow) {
  const auto stays_finite = [](float value, int position) {
    std::vector<float> values(19, 1.0F);
    values[position] = value;
    std::vector<std::byte> result(38);
    return cast_run(DType::float32, reinterpret_cast<const std::byte*>(values.data()),
                    DType::float16, result.data(), 19);
  };
  for (int position = 0; position < 19; ++position) {
    EXPECT_TRUE(stays_finite(65519.99F, position));
    EXPECT_FALSE(stays_finite(-65520.0F, position));
    EXPECT_TRUE(stays_finite(std::numeric_limits<float>::infinity(), position));
    EXPECT_TRUE(stays_finite(std::numeric_limits<float>::quiet_NaN(), position));
  }
}

}  // namespace tpload
