#include "checkpoint/checkpoint.h"

#include "checkpoint/adapter_merge.h"
#include "checkpoint/bind.h"
#include "checkpoint/copies.h"
#include "checkpoint/megatron_settings.h"
#include "checkpoint/overlay.h"
#include "checkpoint/quantization.h"
#include "checkpoint/relayout.h"
#include "checkpoint/rule_finder.h"
#include "checkpoint/schemes.h"
#include "core/errors.h"
#include "core/json.h"
#include "core/lists.h"
#include "core/wire.h"
#include "formats/open_catalog.h"
#include "formats/saved/manifest.h"
#include "model/builtin.h"

namespace tpload {
namespace {

/// With no size in the config, only their values can tell copies of a head from slices of it.
void require_copies(Storage& storage, const Catalog& catalog,
                    const std::vector<const StoredTensor*>& parts) {
  if (parts.size() == 1) return;
  std::vector<Piece> pieces;
  for (const StoredTensor* part : parts)
    std::ranges::copy(part->pieces, std::back_inserter(pieces));
  const std::vector<std::uint64_t> hashes = hash_pieces(storage, catalog.files, pieces, kMiB);
  if (std::ranges::adjacent_find(hashes, std::not_equal_to()) == hashes.end()) return;
  throw failure(printable(catalog.folder), ": tensor ", in_quotes(parts.front()->name),
                " differs between the shards, so each may hold a slice of it; give its size, ",
                "and its split if it has one, in a --model file");
}

/// Shards hold slices of a tensor's rows, unless the architecture says that each has all of them.
std::optional<int64_t> stored_rows(Storage& storage, const Catalog& catalog,
                                   const Architecture& architecture, const std::string& name) {
  const std::string& base = architecture.base_prefix;
  const std::string ending = name.substr(name.starts_with(base + '.') ? base.size() + 1 : 0);
  const auto is_it = [&](const StoredTensor& tensor) {
    return tensor.name.ends_with(ending) &&
           (tensor.name == name ||
            std::ranges::count(other_spellings(tensor.name, base), name) > 0);
  };
  std::vector<const StoredTensor*> parts;
  for (const auto& shard : catalog.shards) {
    const auto tensor = std::ranges::find_if(shard, is_it);
    if (tensor != shard.end()) parts.push_back(&*tensor);
  }
  if (parts.empty()) return std::nullopt;
  if (architecture.has_whole_rows(name)) {
    require_copies(storage, catalog, parts);
    parts.resize(1);
  }
  int64_t rows = 0;
  for (const StoredTensor* part : parts)
    rows = checked_add(rows, part->shape.empty() ? 1 : part->shape[0]);
  return rows;
}

/// The one that transformers would look at: a safetensors file lists its tensors by name.
const StoredTensor* first_floating(const Catalog& catalog) {
  const StoredTensor* first = nullptr;
  for (const StoredTensor& tensor : catalog.shards.front()) {
    if (!is_castable(tensor.dtype) || tensor.pieces.empty()) continue;
    if (first == nullptr || (catalog.format == "safetensors" && tensor.name < first->name &&
                             tensor.pieces[0].file == first->pieces[0].file)) {
      first = &tensor;
    }
  }
  return first;
}

void find_model_dtype(const Catalog& catalog, Checkpoint& checkpoint) {
  if (catalog.dtype) {
    checkpoint.dtype = catalog.dtype;
    checkpoint.dtype_source = "as saved";
    checkpoint.dtypes_settled = true;
  } else if (const auto declared = checkpoint.config.dtype()) {
    checkpoint.dtype = declared->dtype;
    checkpoint.dtype_source =
        cat(declared->key, " in ", printable(name_of(checkpoint.config.path())));
  } else if (const StoredTensor* tensor = first_floating(catalog)) {
    checkpoint.dtype = tensor->dtype;
    checkpoint.dtype_source = "as " + in_quotes(tensor->name);
  }
}

ModelConfig read_config(Storage& storage, const Catalog& catalog,
                        std::vector<std::string>& warnings) {
  const std::string& path = catalog.config_path;
  return with_megatron_args(path.empty() ? ModelConfig() : read_model_config(storage, path),
                            catalog, warnings);
}

/// Empty unless one lies beside the weights.
std::string unused_adapter_warning(const Checkpoint& checkpoint) {
  const auto adapter = std::ranges::find_if(
      checkpoint.other_sets, [](const auto& name) { return name.starts_with("adapter_model"); });
  if (adapter == checkpoint.other_sets.end()) return "";
  return cat("an adapter lies beside the weights, and is not applied: ", printable(*adapter),
             "; to merge it, add --adapter ", printable(checkpoint.folder));
}

Checkpoint understand(Storage& storage, Catalog catalog, ModelConfig config,
                      std::optional<Model> model) {
  if (catalog.may_be_one_slice && !model) {
    throw failure(printable(catalog.files.front().path), ": may hold only slices, and no other ",
                  "rank's shard is beside it; copy them too, or add the model's config.json");
  }
  Checkpoint checkpoint{catalog.format,     catalog.folder,    catalog.files,   catalog.saved_tp,
                        catalog.other_sets, std::move(config), std::move(model)};
  find_model_dtype(catalog, checkpoint);
  checkpoint.recorded_digests = std::move(catalog.digests);
  bind_tensors(std::move(catalog), checkpoint);
  require_equal_scales(storage, checkpoint);
  return checkpoint;
}

/// Models with code of their own borrow a family's `model_type`, and whole tensors need no rules.
Checkpoint understand_as(Storage& storage, Catalog catalog, const ModelConfig& config,
                         const Architecture& architecture) {
  std::optional<Catalog> spare;
  std::string spare_shards;  // A copy would take two allocations for each tensor.
  if (!architecture.has_last_word() && catalog.shards.size() == 1 && !catalog.may_be_one_slice) {
    auto shards = std::move(catalog.shards);
    spare = catalog;
    spare_shards = to_wire(shards);
    catalog.shards = std::move(shards);
  }
  try {
    Model model = build_model(architecture, config, [&](const std::string& name) {
      return stored_rows(storage, catalog, architecture, name);
    });
    return understand(storage, std::move(catalog), config, std::move(model));
  } catch (const Error& error) {
    if (!spare) throw;
    WireReader{spare_shards}(spare->shards);
    Checkpoint unruled = understand(storage, std::move(*spare), config, std::nullopt);
    const std::string_view cause = error.what();
    unruled.misfit = cat("the built-in architecture ", in_quotes(architecture.name),
                         " does not fit (", cause.substr(0, cause.rfind(';')), ')');
    return unruled;
  }
}

Architecture users_architecture(const std::string& path, const std::string& text) {
  Architecture architecture =
      within(printable(path), [&] { return parse_architecture(path, text); });
  architecture.users_text = text;
  return architecture;
}

/// The config does not lead to it, so a saved folder must keep it as it would a user's file.
std::optional<Architecture> named_architecture(const std::string& name) {
  std::optional<Architecture> found = find_architecture(name);
  if (found) found->users_text = dump_json({{"extends", found->name}});
  return found;
}

}  // namespace

std::optional<Architecture> choose_architecture(Storage& storage, const ModelConfig& config,
                                                const std::string& model_file) {
  if (model_file == "none") return std::nullopt;
  if (model_file.empty()) return find_architecture(config.model_type());
  if (model_file.find_first_of("/.") == std::string::npos &&
      storage.look(model_file).kind == Entry::Kind::missing) {
    if (auto builtin = named_architecture(model_file)) return builtin;
    const auto names = transformed(builtin_architectures(), [](const BuiltinArchitecture& each) {
      return std::string(each.name);
    });
    throw refusal("--model ", in_quotes(model_file), " is no file, and no built-in architecture",
                  suggest(model_file, names));
  }
  try {
    return users_architecture(model_file, storage.read_text(storage.pin(model_file)));
  } catch (const Error& error) {
    throw refusal("--model ", error.what());
  }
}

LogicalTensor described_tensor(const ModelTensor& described, std::string name, DType dtype) {
  return {.name = std::move(name),
          .dtype = dtype,
          .shape = described.shape,
          .split = described.split,
          .expert = described.expert,
          .stacks_experts = described.stacks_experts};
}

int64_t Checkpoint::bytes() const {
  int64_t total = 0;
  for (const LogicalTensor& tensor : tensors) total = checked_add(total, tensor.bytes());
  return total;
}

namespace {

Checkpoint interpret(Storage& storage, Catalog catalog, const ModelConfig& config,
                     std::vector<std::string> settings_warnings, const OpenSettings& settings,
                     const LayoutChoice& choose_layout) {
  const std::optional<Architecture> architecture =
      settings.model.empty() && !catalog.architecture.empty()
          ? users_architecture(path_join(catalog.folder, kManifestName), catalog.architecture)
          : choose_architecture(storage, config, settings.model);
  Checkpoint checkpoint = architecture
                              ? understand_as(storage, std::move(catalog), config, *architecture)
                              : understand(storage, std::move(catalog), config, std::nullopt);
  checkpoint.settings_warnings = std::move(settings_warnings);
  const std::string layout =
      choose_layout ? choose_layout(checkpoint).value_or(settings.layout) : settings.layout;
  relayout(checkpoint, layout);
  for (const std::string& overlay_path : settings.overlays) {
    within("--overlay " + printable(overlay_path), [&] {
      Catalog top_catalog = open_catalog(storage, storage.pin(overlay_path));
      const bool is_diff = top_catalog.is_diff;
      const ModelConfig own = with_megatron_args(config, top_catalog, checkpoint.settings_warnings);
      Checkpoint top = understand(storage, std::move(top_catalog), own, checkpoint.model);
      if (top.model && (top.layout != checkpoint.layout || layout != "native"))
        relayout(top, checkpoint.layout);
      apply_overlay(checkpoint, std::move(top), is_diff);
    });
  }
  for (const std::string& adapter : settings.adapters) {
    within("--adapter " + printable(adapter),
           [&] { merge_adapter(storage, storage.pin(adapter), checkpoint); });
  }
  if (settings.model != "none") require_whole_modules(checkpoint);
  return checkpoint;
}

}  // namespace

Checkpoint open_checkpoint(Storage& storage, const std::string& path, const OpenSettings& settings,
                           const LayoutChoice& choose_layout) {
  Catalog catalog = open_catalog(storage, storage.pin(path));
  if (catalog.is_diff) {
    throw refusal(printable(path),
                  ": holds differences, not weights; load their base with --overlay ",
                  printable(path));
  }
  std::vector<std::string> settings_warnings;
  const ModelConfig config = read_config(storage, catalog, settings_warnings);
  return interpret(storage, std::move(catalog), config, std::move(settings_warnings), settings,
                   choose_layout);
}

Checkpoint open_live(Catalog catalog, const ModelConfig& config, const OpenSettings& settings,
                     const LayoutChoice& choose_layout) {
  LocalStorage unused;
  Checkpoint source = interpret(unused, std::move(catalog), config, {}, settings, choose_layout);
  source.is_live = true;
  return source;
}

std::string missing_tensors_warning(const Checkpoint& checkpoint) {
  if (checkpoint.missing.empty()) return "";
  return cat("the checkpoint lacks ", counted(std::ssize(checkpoint.missing), "tensor"),
             " that the model has: ", printable(join(checkpoint.missing, ", ", 4)),
             checkpoint.other_sets.empty()
                 ? ""
                 : "; not read: " + printable(join(checkpoint.other_sets, ", ", 4)));
}

std::string misfit_warning(const Checkpoint& checkpoint) {
  if (checkpoint.misfit.empty()) return "";
  return checkpoint.misfit + ", so the tensors are taken whole and unchecked";
}

std::vector<std::string> warnings_of(const Checkpoint& checkpoint) {
  std::vector<std::string> warnings = checkpoint.overlay_warnings;
  warnings.push_back(misfit_warning(checkpoint));
  std::ranges::copy(checkpoint.settings_warnings, std::back_inserter(warnings));
  warnings.push_back(untranslated_args_warning(checkpoint.config));
  warnings.push_back(unused_adapter_warning(checkpoint));
  warnings.push_back(missing_tensors_warning(checkpoint));
  std::erase(warnings, "");
  return warnings;
}

std::string no_architecture_advice(const Checkpoint& checkpoint) {
  const std::string type = checkpoint.config.model_type();
  const std::string cause =
      !checkpoint.misfit.empty() ? checkpoint.misfit + ';'
      : checkpoint.config.path().empty()
          ? cat(printable(checkpoint.folder), " has no config.json or params.json; add it, or")
          : cat("no architecture is in use for ",
                type.empty() ? printable(checkpoint.config.path())
                             : "model_type " + in_quotes(type),
                ";");
  return cause +
         " describe the model in a file and pass it with --model (see docs/adding-a-model.md)";
}

}  // namespace tpload
