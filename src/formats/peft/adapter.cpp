#include "formats/peft/adapter.h"

#include <set>

#include "core/errors.h"
#include "formats/open_catalog.h"
#include "formats/peft/lora_config.h"

namespace tpload {
namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";

std::string adapter_weights_path(Storage& storage, const std::string& path) {
  const Entry entry = storage.look(path);
  if (entry.kind == Entry::Kind::missing) throw failure(entry.cause);
  if (entry.kind == Entry::Kind::file) return path;
  for (const char* name : {"adapter_model.safetensors", "adapter_model.bin"}) {
    if (entry.has_file(name)) return path_join(path, name);
  }
  throw failure("holds no adapter_model.safetensors or adapter_model.bin; pass the folder that ",
                "peft saved, or add other weights with --overlay");
}

LoraConfig read_lora_config(Storage& storage, const std::string& folder) {
  if (!storage.look(folder).has_file(kAdapterConfig))
    throw failure("has no ", kAdapterConfig, ", which gives the scale; copy it beside the weights");
  const std::string text = storage.read_text(path_join(folder, kAdapterConfig));
  return within(kAdapterConfig, [&] { return LoraConfig(text); });
}

/// The tensors that peft keeps for one module.
struct LoraModule {
  const StoredTensor* a = nullptr;
  const StoredTensor* b = nullptr;
  const StoredTensor* bias = nullptr;
  const StoredTensor* embedding_a = nullptr;
  const StoredTensor* embedding_b = nullptr;
};

/// `matrix` as layers of the box, in which it varies along `box_axis`.
ProductFactor as_factor(const StoredTensor& matrix, int rank_axis, const Box& box, int box_axis) {
  Piece layer = matrix.pieces.front();
  const Dims strides = layer.view.strides;
  layer.view.box = box;
  layer.view.strides = Dims{0, 0}.with(box_axis, strides[1 - rank_axis]);
  return {std::move(layer), strides[rank_axis]};
}

class AdapterReader {
 public:
  AdapterReader(const LoraConfig& config, const std::string& model_type)
      : config_(config), model_type_(model_type) {}

  std::vector<TensorChange> read(const std::vector<StoredTensor>& tensors) {
    for (const StoredTensor& tensor : tensors)
      within([&] { return "tensor " + in_quotes(tensor.name); }, [&] { classify(tensor); });
    for (const auto& each : modules_) {
      within([&] { return "module " + in_quotes(each.first); },
             [&] { add_module(each.first, each.second); });
    }
    std::ranges::stable_sort(changes_, {}, &TensorChange::kind);
    return std::move(changes_);
  }

 private:
  using Kind = TensorChange::Kind;

  void classify(const StoredTensor& tensor) {
    constexpr std::string_view kPrefix = "base_model.model.";
    if (!tensor.name.starts_with(kPrefix))
      throw refusal("it lacks the prefix ", kPrefix, "; save it with peft's save_pretrained");
    const std::string name = tensor.name.substr(kPrefix.size());
    const std::size_t lora = name.find(".lora_");
    if (lora == std::string::npos) return add_whole(name, tensor);
    static const std::map<std::string, const StoredTensor * LoraModule::*> members{
        {"lora_A.weight", &LoraModule::a},
        {"lora_B.weight", &LoraModule::b},
        {"lora_B.bias", &LoraModule::bias},
        {"lora_embedding_A", &LoraModule::embedding_a},
        {"lora_embedding_B", &LoraModule::embedding_b}};
    const auto member = members.find(name.substr(lora + 1));
    if (member == members.end())
      throw refusal("it is no part of a plain LoRA; merge it with peft's merge_and_unload");
    if (!is_castable(tensor.dtype) || tensor.pieces.size() != 1 || tensor.shape.product() == 0) {
      throw refusal("it is ", tensor.dtype, ' ', tensor.shape,
                    "; save the adapter whole, in fp32, fp16 or bf16");
    }
    modules_[name.substr(0, lora)].*member->second = &tensor;
  }

  /// Saved embeddings keep the names that they have inside peft's wrappers.
  void add_whole(std::string name, const StoredTensor& tensor) {
    const auto unwrap = [&](std::string_view wrapper) {
      const std::size_t at = name.find(wrapper);
      if (at != std::string::npos) name.erase(at, wrapper.size() - 1);
      return at != std::string::npos;
    };
    const bool is_bases = unwrap(".base_layer.") || unwrap(".original_module.");
    const bool is_copy = unwrap(".modules_to_save.") || (!is_bases && config_.saves(name));
    changes_.push_back({is_copy ? Kind::own_copy : Kind::overwrite, std::move(name), tensor.shape,
                        tensor.pieces, tensor.dtype});
  }

  void add_module(const std::string& name, const LoraModule& module) {
    const bool is_embedding = module.embedding_a != nullptr || module.embedding_b != nullptr;
    const StoredTensor* a = is_embedding ? module.embedding_a : module.a;
    const StoredTensor* b = is_embedding ? module.embedding_b : module.b;
    if (a == nullptr || b == nullptr ||
        (is_embedding && (module.a != nullptr || module.b != nullptr)))
      throw failure("it needs one lora_A and one lora_B; save the adapter again");
    if (a->shape.size() != 2 || b->shape.size() != 2) {
      throw refusal("its lora_A has shape ", a->shape, ", and only linear layers and embeddings ",
                    "can be merged, not convolutions; merge it with peft's merge_and_unload");
    }
    const int64_t rank = config_.rank_of(name);
    if (a->shape[0] != rank || b->shape[1] != rank) {
      throw failure("its factors have shapes ", a->shape, " and ", b->shape, ", but ",
                    kAdapterConfig, " gives it rank ", rank, "; the config is another adapter's");
    }
    if ((module.bias != nullptr) != (config_.lora_bias && !is_embedding)) {
      throw failure("it has ", module.bias != nullptr ? "a" : "no", " lora_B.bias, against ",
                    "lora_bias in ", kAdapterConfig, "; the config is another adapter's");
    }
    const float scale = config_.scale_of(name);
    const int out_axis = is_embedding || has_inputs_first(name) ? 1 : 0;
    const Box box = Box::whole(Dims{a->shape[1], a->shape[1]}.with(out_axis, b->shape[0]));
    add_sum(name + ".weight", box.shape)
        .products.push_back(
            {as_factor(*b, 1, box, out_axis), as_factor(*a, 0, box, 1 - out_axis), rank, scale});
    if (module.bias == nullptr) return;
    add_sum(name + ".bias", module.bias->shape)
        .terms.emplace_back(module.bias->pieces.front())
        .scale = scale;
  }

  Piece& add_sum(std::string name, const Dims& shape) {
    checked_bytes(shape, DType::float32);
    const Piece sum{0, View::dense(Box::whole(shape), DType::float32)};
    return changes_.emplace_back(TensorChange{Kind::addition, std::move(name), shape, {sum}})
        .pieces.front();
  }

  /// peft goes by a module's class, and saves in `fan_in_fan_out` only what it found last. That
  /// misleads for the models that mix transformers' Conv1D with Linear.
  bool has_inputs_first(const std::string& module) const {
    static const std::set<std::string> mixed{"gpt2", "openai-gpt", "imagegpt",
                                             "decision_transformer"};
    static const std::set<std::string> conv1d{"c_attn", "q_attn", "c_proj", "c_fc"};
    return mixed.contains(model_type_) ? conv1d.contains(module.substr(module.rfind('.') + 1))
                                       : config_.fan_in_fan_out;
  }

  const LoraConfig& config_;
  const std::string& model_type_;
  std::map<std::string, LoraModule> modules_;
  std::vector<TensorChange> changes_;
};

}  // namespace

Adapter read_adapter(Storage& storage, const std::string& path, int first_file,
                     const std::string& model_type) {
  const std::string weights = adapter_weights_path(storage, path);
  const LoraConfig config = read_lora_config(storage, folder_of(weights));
  Catalog catalog = open_catalog(storage, weights);
  if (catalog.shards.size() > 1)
    throw refusal("is split over ranks; save it whole, with peft's save_pretrained");
  for (StoredTensor& tensor : catalog.shards.front()) {
    for (Piece& piece : tensor.pieces) piece.file += first_file;
  }
  return {std::move(catalog.files), AdapterReader(config, model_type).read(catalog.shards.front()),
          config.ensure_weight_tying, std::move(catalog.skipped), config.unknown_keys};
}

}  // namespace tpload
