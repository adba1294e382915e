#include <gmock/gmock.h>

#include "../blank_models.h"
#include "../outcome.h"

namespace tpload {
namespace {

Outcome try_split(const BlankModel& model, int ranks, const Options& options = {}) {
  return try_load(BlankCheckpoint(model).path(), options, ranks);
}

TEST(Division, UnevenSizesNeedTheFlag) {
  EXPECT_TRUE(try_split(blank_llama({.kv_heads = 8}), 3).refused({"--uneven"}));
  EXPECT_TRUE(try_split(blank_llama({.ffn_multiple = 1}), 3).refused({"--uneven"}));
  EXPECT_TRUE(try_split(blank_llama({.heads = 6, .kv_heads = 2}), 4).refused({"--uneven"}));
  EXPECT_TRUE(try_split(blank_gpt2(), 5).refused({"--uneven"}));
}

TEST(Division, ARefusalListsTheSizesThatWork) {
  const Outcome outcome = try_split(blank_llama({.heads = 6, .kv_heads = 2}), 4);
  EXPECT_TRUE(outcome.refused({"heads"}));
  EXPECT_THAT(outcome.message(), testing::ContainsRegex(R"(\b1[^0-9]+2[^0-9]+6\b)"));
}

TEST(Division, RanksMustBeAMultipleOfFewerKvHeadsEvenWhenUneven) {
  EXPECT_TRUE(try_split(blank_llama({.kv_heads = 2}), 3, {.uneven = true}).refused({"heads"}));
}

TEST(Division, TheMeshMustMatchTheJob) {
  EXPECT_TRUE(try_split(blank_llama(), 2, {.dp = 3}).refused({}));
  EXPECT_TRUE(try_split(blank_llama(), 2, {.tp = 2, .dp = 2}).refused({}));
}

TEST(Division, AnUnknownArchitectureCannotSplit) {
  const auto tensors = blank_llama().tensors;
  EXPECT_TRUE(try_split({tensors, ""}, 2).refused({"config"}));
  EXPECT_TRUE(try_split({tensors, R"("model_type": "unheard_of")"}, 2).refused({"unheard_of"}));
}

}  // namespace
}  // namespace tpload
