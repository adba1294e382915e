#include "core/byte_size.h"

#include <gtest/gtest.h>
#include <tpload/error.h>

namespace tpload {

// The values are those of accelerate's convert_file_size_to_int, but for the bare number.
TEST(ByteSize, TakesAcceleratesSpellings) {
  const std::vector<std::pair<const char*, int64_t>> sizes{
      {"1GiB", 1073741824},  {"1gib", 1073741824}, {"1gB", 1000000000}, {"1Gb", 125000000},
      {"1.5GB", 1500000000}, {"0.5MiB", 524288},   {"3Kb", 375},        {"2 GB", 2000000000},
      {"1e3KB", 1000000},    {"1024", 1024}};
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(parse_byte_size(text), bytes) << text;
}

TEST(ByteSize, RefusesTheRest) {
  for (const char* text : {"", "1B", "1G", "1TB", "-1GB", "-1", "GB", "nanGB", "1e30GB", "1,5GB"}) {
    EXPECT_THROW(parse_byte_size(text), Error) << text;
  }
}

}  // namespace tpload
