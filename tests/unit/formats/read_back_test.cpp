#include "formats/read_back.h"

#include <gmock/gmock.h>

#include "../scratch_folder.h"
#include "formats/torch/torch_archive.h"
#include "formats/torch/torch_save.h"

namespace tpload {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<FileTensor> numbered_tensors(int count, const std::string& stem = "t") {
  std::vector<FileTensor> tensors;
  tensors.reserve(count);
  for (int i = 0; i < count; ++i) {
    tensors.push_back(
        {stem + std::to_string(i),
         View::dense(Box::whole({2, i % 5}), i % 2 == 0 ? DType::bfloat16 : DType::float8_e4m3fn)});
  }
  return tensors;
}

auto is_unreadable_for(const std::string& limit) {
  return ThrowsMessage<Error>(AllOf(HasSubstr("would not load again"), HasSubstr(limit)));
}

TEST(ReadBack, AnArchiveOfManyTensorsOpens) {
  std::vector<FileTensor> tensors = numbered_tensors(50'000);
  const ScratchFolder folder;
  OutputFile output(folder.path() + "/many.pth");
  TorchArchive(tensors, {}).write_frame(output);
  const auto file = open_file(output.path());
  const FileContents contents = read_torch_save(*file, {0, file->size()});
  ASSERT_EQ(contents.tensors.size(), tensors.size());
  EXPECT_EQ(contents.tensors.back().name, "t49999");
  EXPECT_EQ(contents.tensors.back().view.byte_range(), tensors.back().view.byte_range());
}

TEST(ReadBack, AnArchivePastALimitIsRefused) {
  std::vector<FileTensor> many = numbered_tensors(220'000);
  EXPECT_THAT([&] { TorchArchive(many, {}); }, is_unreadable_for("1500000 values"));
  std::vector<FileTensor> wordy = numbered_tensors(34'000, std::string(1000, 'x'));
  EXPECT_THAT([&] { TorchArchive(wordy, {}); }, is_unreadable_for("32 MiB of names"));
}

TEST(ReadBack, JsonPastItsLengthIsRefused) {
  const std::string text = std::string(64 * kMiB, ' ') + "{}";
  for (const auto read : {read_back_safetensors_header, read_back_weight_index, read_back_manifest})
    EXPECT_THAT([&] { read(text); }, is_unreadable_for("64 MiB of JSON"));
}

}  // namespace
}  // namespace tpload
