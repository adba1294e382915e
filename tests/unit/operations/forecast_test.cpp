#include "operations/plan/forecast.h"

#include "../blank_models.h"
#include "../outcome.h"
#include "operations/plan/estimate.h"

namespace tpload {
namespace {

TEST(Forecast, AConfigThatDoesNotGiveTheShapesIsRefused) {
  const ScratchFolder folder;
  folder.write("config.json",
               R"({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}})");
  EXPECT_TRUE(try_plan(folder.path()).refused({"quantised"}));
}

TEST(Forecast, ABadClusterIsRefused) {
  const BlankCheckpoint llama(blank_llama());
  const auto try_with = [&](int nodes_with_files, Exchange exchange) {
    return outcome_of([&] {
      make_forecast(llama.path(), {.tp = 2, .exchange = exchange},
                    {.ranks_per_node = 1, .with_files = nodes_with_files});
    });
  };
  EXPECT_TRUE(try_with(3, Exchange::automatic).refused({"only 2 nodes"}));
  EXPECT_TRUE(try_with(1, Exchange::never).refused({"rank 1"}));
}

TEST(Forecast, RatesAreInBytesOrBits) {
  EXPECT_EQ(parse_rate("25GB/s"), 25e9);
  EXPECT_EQ(parse_rate("1.5 TB/s"), 1.5e12);
  EXPECT_EQ(parse_rate("800MiB/s"), 800 * 0x1p20);
  for (const char* text : {"400Gbit/s", "400Gb/s", "400Gbps"})
    EXPECT_EQ(parse_rate(text), 50e9) << text;
}

}  // namespace
}  // namespace tpload
