#include "operations/plan/config_only.h"

#include "checkpoint/bind.h"
#include "checkpoint/relayout.h"
#include "checkpoint/schemes.h"
#include "core/errors.h"
#include "core/json.h"
#include "formats/saved/manifest.h"
#include "formats/weight_sets.h"

namespace tpload {
namespace {

/// Architectures name no classes, so: a matrix within a numbered layer, other than a router, an
/// embedding, a head, or one that the architecture lists.
bool is_linear_weight(const Model& model, const ModelTensor& tensor) {
  const std::vector<std::string> parts = split_text(tensor.name, '.');
  return tensor.shape.size() == 2 && parts.back() == "weight" &&
         std::ranges::any_of(parts,
                             [](const auto& part) { return parse_integer(part).has_value(); }) &&
         !tensor.name.ends_with(".gate.weight") && !tensor.name.ends_with(".router.weight") &&
         (!tensor.split || tensor.split->sections.front().kind != Split::Kind::vocabulary) &&
         std::ranges::none_of(model.architecture.unquantized, [&](const std::string& module) {
           return has_components(tensor.name, module);
         });
}

bool declares_fp4_experts(const Model& model, const ModelConfig& config) {
  for (const char* key : {"expert_dtype", "quantization_config.expert_dtype"}) {
    if (config.find(key).is_string()) return config.find(key) == "fp4";
  }
  const auto usual = model.architecture.defaults.find("expert_dtype");
  return usual != model.architecture.defaults.end() && parse_json(usual->second) == "fp4";
}

bool declares_fp8(const ModelConfig& config) {
  return std::ranges::any_of(std::array{"dtype", "torch_dtype"}, [&](const char* key) {
    return config.find(key).is_string() &&
           config.find(key).get<std::string>().starts_with("float8");
  });
}

/// Each weight of a byte a value comes with fp32 scales: for its blocks, or else one.
Catalog promised_catalog(const Model& model, const ModelConfig& config, DType dtype) {
  Catalog catalog{.files = {{"model.safetensors"}}};
  std::vector<StoredTensor>& tensors = catalog.shards.emplace_back();
  int64_t& end = catalog.files.front().size;
  const auto add = [&](const std::string& name, const Dims& shape, DType own) {
    const View view = View::dense(Box::whole(shape), own, end);
    tensors.push_back({name, own, shape, {{0, view}}});
    end = checked_add(end, view.bytes());
  };
  const Schemes schemes(config);
  const Scheme undeclared{declares_fp8(config) ? Scheme::Form::elements : Scheme::Form::exempt};
  const bool has_fp4_experts = schemes.name() == "fp8" && declares_fp4_experts(model, config);
  for (const ModelTensor& tensor : model.tensors) {
    if (!tensor.is_required()) continue;
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    const bool is_linear = is_linear_weight(model, tensor);
    const bool is_stack = tensor.stacks_experts && tensor.shape.size() == 3;
    const Scheme& scheme =
        (is_linear || is_stack) && config.is_quantized() ? schemes.of(module, false) : undeclared;
    if (is_stack && scheme.form == Scheme::Form::elements) {
      add(tensor.name, tensor.shape, DType::float8_e4m3fn);  // Its scales have no general rule.
      continue;
    }
    if (!is_linear || scheme.form == Scheme::Form::exempt) {
      add(tensor.name, tensor.shape, dtype);
      continue;
    }
    if (scheme.form != Scheme::Form::elements) {
      throw refusal(printable(config.path()), ": a config does not give the tensors of a model ",
                    "quantised as ", in_quotes(schemes.name()), "; plan from the weight files");
    }
    if (has_fp4_experts && tensor.expert) {
      const auto per_byte = [&](int64_t inputs) {
        return tensor.shape.with(1, ceil_div(tensor.shape[1], inputs));
      };
      add(tensor.name, per_byte(2), DType::int8);
      add(module + ".weight_scale", per_byte(kFp4Experts.scale_inputs), DType::float8_e8m0fnu);
      continue;
    }
    add(tensor.name, tensor.shape, DType::float8_e4m3fn);
    add(module + ".weight_scale",
        scheme.scale_inputs == 0 ? Dims()
                                 : Dims{ceil_div(tensor.shape[0], scheme.scale_outputs),
                                        ceil_div(tensor.shape[1], scheme.scale_inputs)},
        DType::float32);
  }
  return catalog;
}

bool has_weights(Entry folder) {
  // An index comes with the other small files, before the weights that it lists. But where
  // names are only guessed, it is all that shows of them.
  std::erase_if(folder.files, [&](const std::string& name) {
    return name.ends_with(".index.json") && !folder.is_guessed;
  });
  const auto is_part = [](const std::string& name) {
    return name.find("-of-") != std::string::npos;
  };
  return !find_weight_sets(folder).empty() || folder.has_file(kUnfinishedMarker) ||
         std::ranges::any_of(folder.files, is_part);
}

}  // namespace

std::optional<std::string> config_without_weights(Storage& storage, const std::string& path) {
  const Entry entry = storage.look(path);
  if (entry.kind == Entry::Kind::file) {
    const bool is_config = path.ends_with("config.json") || path.ends_with("params.json");
    return is_config ? std::optional(path) : std::nullopt;
  }
  for (const char* name : {"config.json", "params.json"}) {
    if (entry.has_file(name) && !has_weights(entry)) return path_join(path, name);
  }
  return std::nullopt;
}

Checkpoint imagine_checkpoint(Storage& storage, const std::string& config_path,
                              const OpenSettings& settings) {
  Checkpoint checkpoint{.format = "config", .folder = folder_of(config_path)};
  const ModelConfig& config = checkpoint.config = read_model_config(storage, config_path);
  if (!settings.overlays.empty() || !settings.adapters.empty()) {
    throw refusal(printable(config_path), ": a config does not give the tensors of an overlay ",
                  "or an adapter; plan from the weight files");
  }
  auto architecture = choose_architecture(storage, config, settings.model);
  if (!architecture) {
    throw refusal("without weights, a plan needs the model's shapes: ",
                  no_architecture_advice(checkpoint));
  }
  checkpoint.model = build_model(std::move(*architecture), config,
                                 [](const std::string&) { return std::nullopt; });
  const auto declared = config.dtype();
  checkpoint.dtype = declared               ? declared->dtype
                     : declares_fp8(config) ? DType::bfloat16
                                            : DType::float32;
  checkpoint.dtype_source = declared ? cat(declared->key, " in ", printable(name_of(config_path)))
                                     : "assumed, as the config names none";

  Catalog catalog = promised_catalog(*checkpoint.model, config, *checkpoint.dtype);
  checkpoint.files = catalog.files;
  bind_tensors(std::move(catalog), checkpoint);
  const bool is_metas = config_path.ends_with("params.json") &&
                        checkpoint.model->architecture.layouts.contains("meta");
  relayout(checkpoint, is_metas && settings.layout == "native" ? "meta" : settings.layout);
  return checkpoint;
}

}  // namespace tpload
