#include "checkpoint/checkpoint.h"
#include "checkpoint/model_config.h"
#include "core/json.h"
#include "fuzzing.h"

namespace tpload {
namespace {

using Files = std::map<std::string, std::string>;

constexpr std::string_view kNextFile = "\n==>";
constexpr const char* kFolder = "/fuzzed/model";
constexpr const char* kAdapter = "/fuzzed/adapter";

/// The file for a header that lacks its offsets, so that a change of shape leaves it sound.
std::string with_zeros_as_data(const std::string& header) {
  constexpr int64_t kMostBytes = kMiB;
  SortedJson json = parse_json(header);
  int64_t end = 0;
  for (const auto& [name, entry] : JsonField(json).members()) {
    if (name == "__metadata__") continue;
    const DType dtype = dtype_from_safetensors(entry.at("dtype").text()).value_or(DType::uint8);
    const int64_t bytes = checked_bytes(entry.at("shape").dims(), dtype);
    if (bytes > kMostBytes - end) throw refusal("too large to be worth the time");
    json[name]["data_offsets"] = {end, end + bytes};
    end += bytes;
  }
  const std::string text = dump_json(Json(json), -1);
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + text + std::string(end, '\0');
}

void mount_files(std::string_view input, OpenSettings& settings) {
  Files model;
  Files adapter;
  while (!input.empty()) {
    const std::string file(input.substr(0, input.find(kNextFile)));
    input.remove_prefix(std::min(file.size() + kNextFile.size(), input.size()));
    const std::string name = file.substr(0, file.find('\n'));
    const std::string text = file.substr(std::min(name.size() + 1, file.size()));
    if (name.find('/') != std::string::npos) continue;
    (name.starts_with("adapter_") ? adapter : model)[name] =
        name.ends_with(".safetensors") ? with_zeros_as_data(text) : text;
  }
  if (!adapter.empty()) settings.adapters = {kAdapter};
  if (model.contains("own.json")) settings.model = path_join(kFolder, "own.json");
  mount_store(kFolder, std::make_shared<MemoryStore>(kFolder, std::move(model)));
  mount_store(kAdapter, std::make_shared<MemoryStore>(kAdapter, std::move(adapter)));
}

void require_covered(const Checkpoint& checkpoint) {
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    int64_t elements = 0;
    for (const Piece& piece : tensor.pieces) {
      require(Box::whole(tensor.shape).contains(piece.view.box), "a piece lies inside its tensor");
      elements += piece.view.box.elements();
    }
    require(elements == tensor.shape.product(), "pieces cover their tensor");
  }
}

}  // namespace

/// A whole folder: each file's name on a line, then its bytes. With 'c' as the first byte,
/// it is also converted, which takes long.
void fuzz(std::string_view input) {
  if (input.empty()) return;
  OpenSettings settings{.layout = input.front() == 'c' ? "vllm" : "native"};
  mount_files(input.substr(1), settings);
  LocalStorage storage;
  const Checkpoint checkpoint = open_checkpoint(storage, kFolder, settings);
  require_covered(checkpoint);
  std::vector<std::string> warnings = warnings_of(checkpoint);
  if (input.front() != 'c') return;
  allow_refusal([&] { hugging_face_config(storage, checkpoint, DType::float16, false, warnings); });
  meta_params(storage, checkpoint, warnings);
}

}  // namespace tpload
