#include "../blank_models.h"
#include "../outcome.h"

namespace tpload {
namespace {

class LayoutRefusal : public testing::Test {
 protected:
  Outcome try_layout(const std::string& layout, int ranks = 1) const {
    return try_load(BlankCheckpoint(model).path(), {.layout = layout}, ranks);
  }

  BlankModel model = blank_llama({.heads = 12, .kv_heads = 6, .head_dim = 8});
};

TEST_F(LayoutRefusal, VllmsPaddedVocabularyMustDivide) {
  EXPECT_TRUE(try_layout("vllm", 3).refused({"64 rows", "1, 2"}));
}

TEST_F(LayoutRefusal, ATensorWithoutARuleCannotFollowItsModule) {
  model.tensors["model.layers.0.self_attn.q_proj.lora_b"] = {{96, 2}, DType::float32};
  EXPECT_TRUE(try_layout("meta").refused({"lora_b", "no rule"}));
}

TEST_F(LayoutRefusal, AFusedTensorNeedsAllItsParts) {
  model.tensors.erase("model.layers.1.self_attn.k_proj.weight");
  EXPECT_TRUE(try_layout("vllm").refused({"layers.1.self_attn.k_proj"}));
}

}  // namespace
}  // namespace tpload
