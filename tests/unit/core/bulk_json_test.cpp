#include <gmock/gmock.h>

#include <random>

#include "../scratch_folder.h"
#include "bulk_json_oracle.h"
#include "formats/hugging_face/weight_index.h"
#include "formats/safetensors/safetensors.h"

namespace tpload {

TEST(BulkJson, TakesWhatTheOtherLibraryTakes) {
  const std::string header =
      "{\"a.b\": {\"dtype\":\"F32\",\"shape\":[],\"at\":[0, 123456789012345678]},\r\n\t\"\":{},"
      R"("\u00e9\n": [null, true, false, -1.5e3, 123456789012345678901234, "\ud83d\ude00"]} )";
  using namespace std::string_view_literals;
  constexpr std::string_view kBytes = "{}[],:\"\\ \n019-+.eEn\x7f\xc3\0"sv;
  int valid = 0;
  for (unsigned seed = 0; seed < 20'000; ++seed) {
    std::mt19937 random(seed);
    std::string text = header;
    for (unsigned edits = seed % 4; edits > 0; --edits) {
      const std::size_t at = random() % text.size();
      const std::size_t removed = random() % 2;
      const std::size_t added = random() % 2;
      text.replace(at, removed, added, kBytes[random() % kBytes.size()]);
    }
    ASSERT_TRUE(bulk_json_agrees(text)) << text;
    valid += SortedJson::accept(text) ? 1 : 0;
  }
  EXPECT_GT(valid, 5000);
  EXPECT_LT(valid, 17'500);
}

TEST(BulkJson, ASyntaxErrorGivesItsPlaceAndTheRemedy) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{\n  \"key\": ,\n}", "at line 2, column 10"},
      {"{\"a\": [1,\n2", "at line 2, column 2"},
      {"{\"a\": 1} {}", "at line 1, column 10"},
      {"{\"a\": \"cut", "never closed"},
      {"{\"a\": \"\xff\"}", "UTF-8"},
      {"[]", "not a JSON object"}};
  for (const auto& broken : cases) {
    EXPECT_THAT([&] { parse_weight_index(broken.first); },
                testing::ThrowsMessage<Error>(testing::AllOf(
                    testing::HasSubstr(broken.second), testing::EndsWith("download it again"))));
  }
}

TEST(BulkJson, AnIndexMayHoldPythonsNumbers) {
  const WeightIndex index = parse_weight_index(
      R"({"metadata": {"loss": NaN, "best": -Infinity}, "weight_map": {"\u0061": "f"}})");
  EXPECT_THAT(index.tensors, testing::ElementsAre(testing::Pair("a", 0)));
}

TEST(BulkJson, AHeaderMayHoldEscapesRepeatsAndFieldsOfItsOwn) {
  const std::string header =
      R"({"__metadata__": {"n": [1e3, {"tpload": "no"}], "tpload": "label"},
          "\u00e9": {"shape": [9], "own": {"shape": null}, "data_offsets": [0, 4],
                     "dt\u0079pe": "F16", "shape": [2]}})";
  const ScratchFolder folder;
  const FileContents contents = read_safetensors(
      *open_file(folder.write("weights", safetensors_of(header + std::string(3, '\0'), "1234"))));
  EXPECT_EQ(contents.label, "label");
  ASSERT_EQ(contents.tensors.size(), 1U);
  EXPECT_EQ(contents.tensors[0].name, "é");
  EXPECT_EQ(contents.tensors[0].view.dtype, DType::float16);
  EXPECT_EQ(contents.tensors[0].view.box.shape, Dims{2});
}

}  // namespace tpload
