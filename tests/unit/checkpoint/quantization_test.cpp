#include "../blank_models.h"
#include "../outcome.h"

namespace tpload {
namespace {

using BlankParts = std::map<std::string, BlankTensor>;

struct StoredScheme {
  std::string settings;
  std::function<BlankParts(int64_t rows, int64_t columns)> parts;
};

StoredScheme fp8_by_channel() {
  return {R"("quant_method": "fp8")", [](int64_t rows, int64_t columns) {
            return BlankParts{{"weight", {{rows, columns}, DType::float8_e4m3fn}},
                              {"weight_scale", {{rows, 1}, DType::float32}}};
          }};
}

StoredScheme fp8_by_block(int64_t block) {
  return {cat(R"("quant_method": "fp8", "weight_block_size": )", Dims{block, block}),
          [=](int64_t rows, int64_t columns) {
            const Dims blocks{ceil_div(rows, block), ceil_div(columns, block)};
            return BlankParts{{"weight", {{rows, columns}, DType::float8_e4m3fn}},
                              {"weight_scale_inv", {blocks, DType::float32}}};
          }};
}

StoredScheme four_bit_gptq(int64_t group, bool desc_act = false) {
  return {cat(R"("quant_method": "gptq", "bits": 4, "group_size": )", group, R"(, "desc_act": )",
              desc_act ? "true" : "false"),
          [=](int64_t rows, int64_t columns) {
            return BlankParts{{"qweight", {{columns / 8, rows}, DType::int32}},
                              {"qzeros", {{columns / group, rows / 8}, DType::int32}},
                              {"scales", {{columns / group, rows}, DType::float16}},
                              {"g_idx", {{columns}, DType::int32}}};
          }};
}

StoredScheme four_bit_awq() {
  return {R"("quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm")",
          [](int64_t rows, int64_t columns) {
            return BlankParts{{"qweight", {{columns, rows / 8}, DType::int32}},
                              {"qzeros", {{columns / 16, rows / 8}, DType::int32}},
                              {"scales", {{columns / 16, rows}, DType::float16}}};
          }};
}

BlankModel quantized_llama(const BlankLlamaSizes& sizes, const StoredScheme& scheme) {
  const BlankModel plain = blank_llama(sizes);
  BlankModel model{{}, cat(plain.config, R"(, "quantization_config": {)", scheme.settings, '}')};
  for (const auto& [name, tensor] : plain.tensors) {
    if (!name.ends_with("_proj.weight")) {
      model.tensors[name] = tensor;
      continue;
    }
    for (const auto& [leaf, part] : scheme.parts(tensor.shape[0], tensor.shape[1]))
      model.tensors[name.substr(0, name.rfind('.') + 1) + leaf] = part;
  }
  return model;
}

TEST(Quantization, ALayoutThatWouldNeedRequantisingIsRefused) {
  const auto refused = [](const StoredScheme& scheme, const char* layout, const char* cause) {
    const BlankCheckpoint llama(quantized_llama(
        {.heads = 8, .kv_heads = 2, .head_dim = 32, .ffn_multiple = 128, .layers = 1}, scheme));
    return try_load(llama.path(), {.layout = layout}).refused({"--layout", "layers.0", cause});
  };
  EXPECT_TRUE(refused(four_bit_gptq(16, true), "vllm", "cannot be merged"));
  EXPECT_TRUE(refused(fp8_by_block(128), "vllm", "inside a quantisation block"));
  EXPECT_TRUE(refused(fp8_by_block(16), "meta", "between scale blocks"));
  EXPECT_TRUE(refused(four_bit_awq(), "meta", "packed words"));
}

TEST(Quantization, ACutThroughABlockNeedsUneven) {
  for (const StoredScheme& scheme : {fp8_by_block(128), four_bit_gptq(128)}) {
    const BlankCheckpoint llama(quantized_llama(
        {.heads = 6, .kv_heads = 6, .head_dim = 64, .ffn_multiple = 384, .layers = 1}, scheme));
    EXPECT_TRUE(try_load(llama.path(), {}, 2)
                    .refused({"quantisation block", "Sizes that work: 1, 3", "--uneven"}))
        << scheme.settings;
  }
}

class QuantizedOverlay : public testing::Test {
 protected:
  testing::AssertionResult is_refused(const BlankModel& base, const BlankModel& overlay) const {
    const BlankCheckpoint below(base);
    const BlankCheckpoint above(overlay);
    return try_load(below.path(), {.overlays = {above.path()}}).refused({query, "quantised"});
  }

  const BlankLlamaSizes sizes{
      .heads = 6, .kv_heads = 6, .head_dim = 16, .ffn_multiple = 32, .layers = 1};
  const std::string query = "model.layers.0.self_attn.q_proj";
};

TEST_F(QuantizedOverlay, APlainWeightCannotMeetTheScalesBelow) {
  BlankModel plain;
  plain.tensors[query + ".weight"] = blank_llama(sizes).tensors.at(query + ".weight");
  EXPECT_TRUE(is_refused(quantized_llama(sizes, fp8_by_block(16)), plain));
  EXPECT_TRUE(is_refused(quantized_llama(sizes, four_bit_gptq(16)), plain));
}

TEST_F(QuantizedOverlay, NeedsAQuantisedBase) {
  EXPECT_TRUE(is_refused(blank_llama(sizes), quantized_llama(sizes, fp8_by_channel())));
}

}  // namespace
}  // namespace tpload
