#include "formats/safetensors/safetensors.h"
#include "formats/weight_files.h"
#include "fuzzing.h"

namespace tpload {
namespace {

void read_and_rewrite(const std::string& bytes) {
  FileContents contents = read_file_contents(StringFile(bytes));
  require_inside(contents, {8, std::ssize(bytes)});
  if (contents.format != "safetensors") return;
  std::string rewritten = lay_out_safetensors(contents.tensors);
  for (const FileTensor& tensor : contents.tensors) rewritten.append(tensor.view.bytes(), '\0');
  std::size_t read_again = SIZE_MAX;
  allow_refusal([&] { read_again = read_safetensors(StringFile(rewritten)).tensors.size(); });
  require(read_again == contents.tensors.size(), "what we write, we read");
}

}  // namespace

/// Most mutations break the length field, so the input is also tried with that mended.
void fuzz(std::string_view input) {
  std::string bytes(input);
  allow_refusal([&] { read_and_rewrite(bytes); });
  const std::size_t brace = input.rfind('}');
  if (brace == std::string_view::npos || brace < 8) return;
  const std::uint64_t length = std::min(input.find_first_not_of(' ', brace + 1), input.size()) - 8;
  bytes.replace(0, 8, reinterpret_cast<const char*>(&length), 8);
  if (bytes != input) read_and_rewrite(bytes);
}

}  // namespace tpload
