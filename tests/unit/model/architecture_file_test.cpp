#include "../blank_models.h"
#include "../outcome.h"
#include "checkpoint/checkpoint.h"

namespace tpload {
namespace {

Outcome try_open(const std::string& path, const OpenSettings& settings = {}) {
  LocalStorage storage;
  return outcome_of([&] { open_checkpoint(storage, path, settings); });
}

std::string in_layer(const std::string& members) {
  return cat(R"("modules": {"model.layers.{layers}": {)", members, "}}");
}

TEST(ArchitectureFile, AMistakeIsNamedByItsKey) {
  const std::vector<std::pair<std::string, Words>> mistakes{
      {R"("module": {})", {"module", "'modules'"}},
      {R"("sizes": {"hidden": "hidden_size +"})", {"sizes/hidden", "expected a name"}},
      {R"json("sizes": {"hidden": "sqrt(4)"})json", {"sizes/hidden", "'sqrt'"}},
      {R"("splits": {"ffn": {"kind": "columns", "count": 4}})", {"splits/ffn/kind", "rows"}},
      {R"("splits": {"ffn": {"kind": "rows"}})", {"splits/ffn", "count"}},
      {R"("ignored": ["layers.{depth}"])", {"ignored", "'depth'"}},
      {R"("no_split": "Block")", {"no_split"}},
      {R"("parts": {"text": {"model_type": "'llama'"}})", {"parts/text", "config"}},
      {R"("layouts": {"mine": {"a.{layers}": "b"}})", {"layouts/mine", "placeholders"}},
      {in_layer(R"("extra": ["hiden"])"), {"extra", "'hiden'", "'hidden'"}},
      {in_layer(R"("extra": ["ffn", "query"])"), {"extra", "only one axis"}},
      {in_layer(R"("extra": [["ffn", "hidden"]])"), {"extra", "not under 'splits'"}},
      {in_layer(R"("extra": {"@shap": []})"), {"@shap", "'@shape'"}},
      {in_layer(R"("extra": {"@shape": [], "@tied_if": "tied"})"), {"extra", "'@tied_to'"}},
      {in_layer(R"("extra": {"@shape": [], "@computed": "long int"})"), {"@computed", "dtype"}},
      {in_layer(R"("extra": {"@shape": ["ffn"], "@stacks_experts": true})"),
       {"extra", "first axis"}},
      {in_layer(R"("extra": {"@expert": true})"), {"@expert", "repeat"}},
      {in_layer(R"("extra": {"@extra": 1})"), {"@extra", "repeat"}},
      {in_layer(R"("extra": {"@shape": [], "@optional": true})"), {"extra", "on a module"}},
      {in_layer(R"("extra": {"@shape": [4], "@transposed_if": true})"), {"extra", "two axes"}},
      {in_layer(R"("extra": {"@after": "attn"})"), {"@after", "'attn'"}},
      {in_layer(R"("extra": {"@use": "norm"})"), {"@use", "'norm'"}},
      {in_layer(R"("extra": {"@parts": ["text"]})"), {"@parts", "'text'"}},
      {in_layer(R"("extra": null)"), {"extra", "not there"}},
      {in_layer(R"("mlp": ["hidden"])"), {"mlp", "both a tensor and a module"}},
      {in_layer(R"("mlp.up_proj.weight.scale": [])"), {"weight.scale", "is a tensor"}},
      {R"("blocks": {"loop": {"x": {"@use": "loop"}}}, "modules": {"@use": "loop"})", {"itself"}}};
  const BlankCheckpoint llama(blank_llama({.layers = 1}));
  const ScratchFolder scratch;
  for (auto [change, words] : mistakes) {
    const std::string file =
        scratch.write("mine.json", cat(R"({"extends": "llama", )", change, '}'));
    words.push_back(file);
    EXPECT_TRUE(try_open(llama.path(), {.model = file}).refused(words)) << change;
  }
}

TEST(ModelConfig, AValueThatMakesNoSenseIsNamed) {
  const BlankCheckpoint llava(
      {blank_llama({.layers = 1}).tensors,
       R"("model_type": "llava", "vision_config": {"num_hidden_layers": "many"})"});
  EXPECT_TRUE(
      try_open(llava.path()).failed({"config.json", "vision_config", "num_hidden_layers", "many"}));
}

}  // namespace
}  // namespace tpload
