#include <gtest/gtest.h>

#include <random>

#include "json_recorder.h"

namespace tpload {

TEST(SimpleJson, GivesTheGeneralParsersEventsOrNone) {
  const std::string header =
      "{\"a.b\": {\"dtype\":\"F32\",\"shape\":[],\"at\":[0, 123456789012345678]},\r\n\t\"\":{}} ";
  using namespace std::string_view_literals;
  constexpr std::string_view kBytes = "{}[],:\"\\ \n019-+.eEn\x7f\xc3\0"sv;
  int taken = 0;
  for (unsigned seed = 0; seed < 4000; ++seed) {
    std::mt19937 random(seed);
    std::string text = header;
    for (unsigned edits = seed % 4; edits > 0; --edits) {
      const std::size_t at = random() % text.size();
      const std::size_t removed = random() % 2;
      const std::size_t added = random() % 2;
      text.replace(at, removed, added, kBytes[random() % kBytes.size()]);
    }
    ASSERT_TRUE(simple_json_is_faithful(text)) << text;
    JsonRecorder events;
    taken += read_simple_json(text, events) ? 1 : 0;
  }
  EXPECT_GT(taken, 1000);
  EXPECT_LT(taken, 3500);
}

}  // namespace tpload
