#include "../outcome.h"
#include "../scratch_folder.h"

namespace tpload {
namespace {

testing::AssertionResult fails_to_load(const std::string& bytes, Words words = {}) {
  const ScratchFolder folder;
  words.emplace_back("model.safetensors");
  return try_load(folder.write("model.safetensors", bytes)).failed(words);
}

std::string with_16_bytes(const std::string& header) {
  return safetensors_of(header, std::string(16, '\0'));
}

std::string one_fp32_tensor(const Dims& shape, const Dims& offsets) {
  return with_16_bytes(cat(R"({"the.tensor": {"dtype": "F32", "shape": )", shape,
                           R"(, "data_offsets": )", offsets, "}}"));
}

TEST(SafetensorsHeader, ABadFrameNamesTheFile) {
  EXPECT_TRUE(fails_to_load("\x01\x02\x03"));
  EXPECT_TRUE(fails_to_load(field_of(std::uint64_t{1} << 63, 8) + "{}"));
  EXPECT_TRUE(fails_to_load(with_16_bytes(R"({"a": )")));
  EXPECT_TRUE(fails_to_load(with_16_bytes("[]")));
  EXPECT_TRUE(fails_to_load(one_fp32_tensor({2, 2}, {8, 24})));
}

TEST(SafetensorsHeader, ABadEntryNamesItsTensor) {
  EXPECT_TRUE(fails_to_load(one_fp32_tensor({2, 3}, {0, 16}), {"the.tensor"}));
  EXPECT_TRUE(fails_to_load(one_fp32_tensor({-2, -2}, {0, 16}), {"the.tensor"}));
  EXPECT_TRUE(fails_to_load(one_fp32_tensor({(int64_t{1} << 62) + 1, 4}, {0, 16}), {"the.tensor"}));
  EXPECT_TRUE(fails_to_load(one_fp32_tensor({2, 2}, {16, 0}), {"the.tensor"}));
}

}  // namespace
}  // namespace tpload
