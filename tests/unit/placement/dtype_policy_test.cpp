#include "../blank_models.h"
#include "../outcome.h"

namespace tpload {
namespace {

TEST(DtypePolicy, ABadNameIsRefusedByPlanAndLoad) {
  const std::vector<std::pair<Options, Words>> requests{
      {{.keep_stored = {"mlp.up"}}, {"--keep-stored", "'mlp.up_proj'"}},
      {{.dtype_of = {{"lm_heads", "fp16"}}}, {"--dtype-of", "'lm_head'"}},
      {{.promote_trainable = {"proj"}}, {"--promote-trainable", "'proj'"}},
      {{.dtype_of = {{"mlp", "int8"}}}, {"'int8'", "bf16"}},
      {{.keep_stored = {"up_proj"}, .dtype_of = {{"mlp", "fp16"}}},
       {"different dtypes", "up_proj"}}};
  const BlankCheckpoint llama(blank_llama({.dtype = DType::float32}));
  for (const auto& [options, words] : requests) {
    EXPECT_TRUE(try_plan(llama.path(), options).refused(words));
    EXPECT_TRUE(try_load(llama.path(), options).refused(words));
  }
}

TEST(DtypePolicy, AnArchitecturesBadNameIsRefusedInAnyDtype) {
  const BlankCheckpoint router({{{"router.bias", {{256}, DType::float32}},
                                 {"router.weight", {{4, 4}, DType::float32}},
                                 {"wo.weight", {{4, 4}, DType::float32}}},
                                ""});
  const char* modules =
      R"({"router.bias": ["256"], "router.weight": ["4", "4"], "wo.weight": ["4", "4"]})";
  const ScratchFolder scratch;
  for (const char* key : {"keep_fp32", "keep_fp32_strict", "keep_stored"}) {
    const std::string file = scratch.write(
        "architecture.json", cat(R"({"modules": )", modules, ", \"", key, R"(": ["routr"]})"));
    EXPECT_TRUE(try_load(router.path(), {.model = file}).refused({key, "'router'"}));
  }
}

}  // namespace
}  // namespace tpload
