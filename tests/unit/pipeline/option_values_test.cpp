#include <gmock/gmock.h>

#include "../blank_models.h"
#include "../outcome.h"

namespace tpload {
namespace {

TEST(OptionValues, AWrongOneIsRefusedByName) {
  const std::vector<std::pair<Options, std::string>> requests{
      {{.dtype = "int3"}, "dtype"}, {{.staging = kMiB / 2}, "staging"}, {{.tp = 0}, "tp"}};
  const BlankCheckpoint llama(blank_llama());
  for (const auto& [options, name] : requests) {
    const Outcome outcome = try_load(llama.path(), options);
    EXPECT_TRUE(outcome.refused({name}));
    EXPECT_THAT(outcome.message(), testing::ContainsRegex(cat(R"(\b)", name, R"(\b)")));
  }
}

}  // namespace
}  // namespace tpload
