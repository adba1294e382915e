#include <map>
#include <set>

#include "formats/dcp/dcp.h"
#include "formats/readers.h"
#include "formats/torch/state_dict.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

/// It grows with tensors times ranks, by some 130 bytes and 20 values for each chunk.
constexpr int64_t kLongestDcpMetadata = 192 * kMiB;
constexpr int64_t kDcpBytesPerValue = 4;

constexpr std::string_view kMegatronState = "common_state/shard_0_1";

/// Fields are found by a search, and a pickle could put one huge object in many places.
const PyValue& small_object(const PyValue& object) {
  constexpr std::size_t kMostFields = 64;
  const PyValue* fields = object.is_mapping() ? &object : object.state;
  if (fields != nullptr && fields->items.size() > 2 * kMostFields) {
    throw over_limit(kMostFields, "fields in an object");
  }
  return object;  // NOLINT(bugprone-return-const-ref-from-parameter): the pickle owns it.
}

/// A saved tensor, and the keys of the dicts that it was nested in.
struct DcpEntry {
  std::string_view name;
  const PyValue* description;
  std::vector<std::string_view> nest;
};

/// Reduces `entries` to the model's, and returns the start of their names that is only nesting.
std::string keep_model(std::vector<DcpEntry>& entries) {
  std::erase_if(entries, [](const DcpEntry& entry) {
    return is_training_state(entry.name) || std::ranges::any_of(entry.nest, is_training_state);
  });
  std::string walked;
  std::string nesting;
  for (std::size_t depth = 0; !entries.empty(); ++depth) {
    const auto key_of = [&](const DcpEntry& entry) {
      return depth < entry.nest.size() ? entry.nest[depth] : "";
    };
    std::set<std::string_view> keys;
    for (const DcpEntry& entry : entries) keys.insert(key_of(entry));
    const auto* model =
        std::ranges::find_if(kModelKeys, [&](auto key) { return keys.contains(key); });
    const bool names_model = model != kModelKeys.end();
    // A lone key such as "app" is a wrapper only if a model's key follows it.
    const std::string_view key = names_model ? *model : keys.size() == 1 ? *keys.begin() : "";
    if (key.empty()) break;
    std::erase_if(entries, [&](const DcpEntry& entry) { return key_of(entry) != key; });
    walked.append(key) += '.';
    if (names_model) nesting = walked;
  }
  return nesting;
}

class DcpMetadataReader {
 public:
  DcpMetadataReader(const Pickle& pickle, DcpScope scope)
      : root_(pickle.root()), scope_(scope), chunks_left_(std::ssize(pickle.values())) {}

  DcpMetadata read() {
    std::vector<DcpEntry> entries = tensor_entries();
    const std::string nesting = keep_model(entries);
    for (const DcpEntry& entry : entries) {
      if (!kept_.insert(entry.name).second) {
        throw damaged_pickle(cat("lists tensor ", in_quotes(entry.name), " twice"));
      }
    }
    root_.at("storage_data").each_member([&](const PyValue& index, const PyValue& place) {
      const std::string_view name = small_object(index).at("fqn").string();
      if (name == kMegatronState) result_.megatron_state = {record_of(place)};
      if (kept_.contains(name)) places_[{name, index.at("offset").dims()}] = &place;
    });
    for (const DcpEntry& entry : entries) {
      result_.tensors.push_back(within([&] { return "tensor " + in_quotes(entry.name); },
                                       [&] { return tensor_of(entry, nesting); }));
    }
    root_.at("state_dict_metadata").each_member([&](const PyValue& name, const PyValue&) {
      if (!kept_.contains(name.text)) list_skipped(result_.skipped, name.text);
    });
    return std::move(result_);
  }

 private:
  std::vector<DcpEntry> tensor_entries() const {
    std::map<std::string_view, const PyValue*> key_paths;
    if (const PyValue* planned = root_.find("planner_data")) {
      planned->each_member([&](const PyValue& name, const PyValue& keys) {
        if (keys.kind == PyValue::Kind::sequence) key_paths[name.text] = &keys;
      });
    }
    std::vector<DcpEntry> entries;
    root_.at("state_dict_metadata").each_member([&](const PyValue& name, const PyValue& value) {
      if (!value.callee().ends_with(".TensorStorageMetadata")) return;
      if (entries.size() == kMostTensors) throw over_limit(kMostTensors, "tensors");
      DcpEntry& entry = entries.emplace_back(DcpEntry{name.string(), &small_object(value)});
      const auto path = key_paths.find(entry.name);
      if (path == key_paths.end()) return;
      const auto& keys = path->second->items;
      for (std::size_t i = 0; i + 1 < keys.size() && i < kDeepestDict; ++i) {
        entry.nest.push_back(keys[i]->text);
      }
    });
    return entries;
  }

  DcpMetadata::Tensor tensor_of(const DcpEntry& entry, const std::string& nesting) {
    const PyValue& properties = small_object(entry.description->at("properties"));
    const PyValue* type = properties.find("dtype");
    if (type == nullptr && properties.state != nullptr) type = &properties.state->item(0);
    const auto dtype = type == nullptr ? std::nullopt : dtype_from_name(type->text);
    if (!dtype) throw failure("has a dtype that tpload does not load; convert it with torch");
    const std::size_t nested = entry.name.starts_with(nesting) ? nesting.size() : 0;
    DcpMetadata::Tensor tensor{.name = std::string(entry.name.substr(nested)),
                               .dtype = *dtype,
                               .shape = entry.description->at("size").dims(),
                               .nesting = nesting.substr(0, nested)};
    checked_bytes(tensor.shape, *dtype);

    std::vector<Box> boxes;
    const auto& chunks = entry.description->at("chunks").items;
    chunks_left_ -= std::ssize(chunks);
    if (chunks_left_ < 0) throw damaged_pickle("gives many tensors the same chunks");
    for (const PyValue* chunk : chunks) {
      const Box box{small_object(*chunk).at("offsets").dims(), chunk->at("sizes").dims()};
      if (checked_bytes(box.shape, *dtype) == 0) continue;
      const auto place = places_.extract({entry.name, box.origin});
      if (!place || box.origin.size() != tensor.shape.size() || box.ndim() != tensor.shape.size()) {
        throw failure("no data file holds its part at ", box.origin, "; save the checkpoint again");
      }
      boxes.push_back(box);
      tensor.chunks.push_back({box, record_of(*place.mapped())});
    }
    if (scope_ == DcpScope::job) check_tiling(tensor.shape, std::move(boxes));
    return tensor;
  }

  DcpMetadata::Record record_of(const PyValue& place) {
    const PyValue* encodings = small_object(place).find("transform_descriptors");
    if (encodings != nullptr && !encodings->items.empty()) {
      throw failure("is encoded with ", in_quotes(encodings->items.front()->text),
                    ", so it cannot be read in parts; save it again without that extension");
    }
    const std::string_view name = place.at("relative_path").string();
    if (name.find('/') != std::string_view::npos) {
      throw failure("names the file ", in_quotes(name), ", which does not lie beside ",
                    kDcpMetadata, "; save the checkpoint again with torch's own writer");
    }
    const auto [file, fresh] = file_of_.try_emplace(name, static_cast<int>(result_.files.size()));
    if (fresh) result_.files.emplace_back(name);
    return {file->second, place.at("offset").count(), place.at("length").count()};
  }

  const PyValue& root_;
  DcpScope scope_;
  int64_t chunks_left_;
  std::set<std::string_view> kept_;
  std::map<std::pair<std::string_view, Dims>, const PyValue*> places_;
  std::map<std::string_view, int> file_of_;
  DcpMetadata result_;
};

}  // namespace

DcpMetadata parse_dcp_metadata(std::string_view bytes, DcpScope scope) {
  ByteCursor cursor(bytes, "pickle");
  const Pickle pickle(cursor, std::max(Pickle::kMostValues, std::ssize(bytes) / kDcpBytesPerValue));
  return DcpMetadataReader(pickle, scope).read();
}

DcpMetadata read_dcp_metadata(const File& file, DcpScope scope) {
  reject_impostors(file);
  if (file.size() > kLongestDcpMetadata) {
    throw over_limit(kLongestDcpMetadata / kMiB, "MiB",
                     "save the model without the optimizer's state");
  }
  return parse_dcp_metadata(file.read({0, file.size()}), scope);
}

}  // namespace tpload
