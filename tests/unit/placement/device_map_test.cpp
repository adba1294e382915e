#include <cstdio>

#include "../blank_models.h"
#include "../outcome.h"

namespace tpload {
namespace {

using StatedBudgets = std::map<std::string, int64_t>;

/// That of the longest dotted prefix in the map.
MapDevice mapped_device(const LoadPlan& planned, std::string name) {
  const std::map<std::string, MapDevice> map(planned.device_map.begin(), planned.device_map.end());
  while (!name.empty() && !map.contains(name)) {
    const std::size_t dot = name.rfind('.');
    name.resize(dot == std::string::npos ? 0 : dot);
  }
  return map.at(name);
}

std::vector<int> stages_of_layers(const LoadPlan& planned, int layers) {
  std::vector<int> stages(layers);
  for (int layer = 0; layer < layers; ++layer)
    stages[layer] = std::get<int>(mapped_device(planned, cat("model.layers.", layer)));
  return stages;
}

TEST(DeviceMaps, LayersAreDealtEvenly) {
  for (const std::vector<int>& stages :
       {std::vector{0, 0, 0, 1, 1}, {0, 0, 1, 1, 1, 2, 2}, {0, 1, 2, 3}}) {
    const int layers = static_cast<int>(stages.size());
    const BlankCheckpoint llama(blank_llama({.layers = layers}));
    const LoadPlan planned = plan(llama.path(), {.pp = stages.back() + 1});
    EXPECT_EQ(stages_of_layers(planned, layers), stages);
    const std::map<std::string, MapDevice> map(planned.device_map.begin(),
                                               planned.device_map.end());
    EXPECT_EQ(map.at("model.embed_tokens"), MapDevice(0));
    EXPECT_EQ(map.at("lm_head"), MapDevice(stages.back()));
  }
}

class SixLayers : public testing::Test {
 protected:
  const BlankModel model = blank_llama({.layers = 6});
  const BlankCheckpoint llama{model};
};

TEST_F(SixLayers, StagesAreCutByMemory) {
  const auto stages = [&](const char* strategy, int64_t at_the_ends) {
    const StatedBudgets budgets{{"0", at_the_ends}, {"1", model.bytes()}, {"2", at_the_ends}};
    return stages_of_layers(
        plan(llama.path(), {.pp = 3, .device_map = strategy, .max_memory = budgets}), 6);
  };
  EXPECT_EQ(stages("auto", model.bytes()), (std::vector{0, 0, 1, 1, 2, 2}));
  EXPECT_EQ(stages("auto", model.bytes() / 5), (std::vector{0, 1, 1, 1, 1, 2}));
  EXPECT_EQ(stages("sequential", model.bytes()), (std::vector{0, 0, 0, 0, 1, 2}));
  EXPECT_EQ(stages("balanced_low_0", model.bytes()), (std::vector{1, 1, 1, 2, 2, 2}));
}

TEST_F(SixLayers, TheSuggestedMeshIsTheSmallestThatFits) {
  const auto fits = [&](int tp, int pp, int64_t budget) {
    Options options{.tp = tp, .pp = pp, .device_map = "auto"};
    for (int stage = 0; stage < pp; ++stage) options.max_memory[cat(stage)] = budget;
    return try_plan(llama.path(), options).errors.empty();
  };
  for (const char* strategy : {"", "auto"}) {
    for (const int percent : {60, 30, 22}) {
      SCOPED_TRACE(cat("strategy '", strategy, "', ", percent, "% of the model"));
      const int64_t budget = model.bytes() * percent / 100;
      const Options options{.device_map = strategy, .max_memory = {{"0", budget}}};
      EXPECT_TRUE(try_load(llama.path(), options).refused({"short"}));
      const Outcome outcome = try_plan(llama.path(), options);
      ASSERT_TRUE(outcome.refused({"short", "--tp "}));

      const std::string advice = outcome.message().substr(outcome.message().find("--tp "));
      int tp = 0;
      int pp = 0;
      ASSERT_EQ(std::sscanf(advice.c_str(), "--tp %d --pp %d", &tp, &pp), 2) << advice;
      EXPECT_TRUE(fits(tp, pp, budget)) << advice;
      for (int other_tp = 1; other_tp <= 6; ++other_tp) {
        for (int other_pp = 1; other_pp <= 6 && other_tp * other_pp < tp * pp; ++other_pp)
          EXPECT_FALSE(fits(other_tp, other_pp, budget)) << other_tp << " x " << other_pp;
      }
    }
  }
}

TEST_F(SixLayers, ABadRequestIsRefused) {
  const std::vector<std::pair<Options, Words>> requests{
      {{.device_map = "ballanced"}, {"'ballanced'", "balanced_low_0"}},
      {{.device_map = R"({"": 0, "model.layer.1": 0})"}, {"'model.layers.1'"}},
      {{.device_map = R"({"model": 0})"}, {"'lm_head.weight'"}},
      {{.device_map = R"({"": "gpu"})"}, {"'gpu'"}},
      {{.device_map = R"({"": -1})"}, {"'-1'"}},
      {{.device_map = R"({"": 0,)"}, {"--device-map", "line 1"}},
      {{.device_map = R"({"": "disk"})"}, {"--offload-dir"}},
      {{.device_map = R"({"": 1})", .max_memory = {{"0", kGiB}}}, {"stage 1", "short"}},
      {{.pp = 2, .device_map = R"({"": 0})"}, {"stage 1 would be empty"}},
      {{.pp = 2, .device_map = "auto", .max_memory = {{"1", kGiB}}}, {"stage 0"}},
      {{.pp = 2, .max_memory = {{"0", kGiB}, {"2", kGiB}}}, {"stage 2", "--pp 2"}},
      {{.max_memory = {{"gpu0", kGiB}}}, {"--max-memory", "'gpu0'"}},
      {{.max_memory = {{"0", 1000}}}, {"no mesh fits"}},
      {{.no_split = {"LlamaLayer"}}, {"'LlamaDecoderLayer'"}},
      {{.tp = 5}, {"Sizes that work"}}};
  for (const auto& [options, words] : requests)
    EXPECT_TRUE(try_plan(llama.path(), options).refused(words));
}

TEST(DeviceMaps, AnEmptyStageIsRefusedByName) {
  const BlankCheckpoint llama(blank_llama());
  EXPECT_TRUE(try_load(llama.path(), {.pp = 3}, 3).refused({"stage 2", "2 layers"}));
}

}  // namespace
}  // namespace tpload
