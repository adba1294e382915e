#include "checkpoint/checkpoint.h"

#include "checkpoint/bind.h"
#include "checkpoint/copies.h"
#include "checkpoint/overlay.h"
#include "checkpoint/relayout.h"
#include "checkpoint/rule_finder.h"
#include "core/errors.h"
#include "formats/open_catalog.h"
#include "formats/saved/manifest.h"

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

ModelConfig read_config(Storage& storage, const Catalog& catalog) {
  if (!catalog.config_path.empty())
    return {catalog.config_path, storage.read_text(catalog.config_path)};
  if (catalog.embedded_config.empty()) return {};
  return {path_join(catalog.folder, "config.json"), catalog.embedded_config};
}

Checkpoint understand(Storage& storage, Catalog catalog, ModelConfig config,
                      std::optional<Model> model) {
  Checkpoint checkpoint{catalog.format,     catalog.folder,    catalog.files,   catalog.saved_tp,
                        catalog.other_sets, std::move(config), std::move(model)};
  find_model_dtype(catalog, checkpoint);
  checkpoint.recorded_digests = std::move(catalog.digests);
  bind_tensors(std::move(catalog), checkpoint);
  require_equal_scales(storage, checkpoint);
  return checkpoint;
}

Architecture users_architecture(const std::string& path, const std::string& text) {
  Architecture architecture =
      within(printable(path), [&] { return parse_architecture(path, text); });
  architecture.users_text = text;
  return architecture;
}

}  // namespace

std::optional<Architecture> choose_architecture(Storage& storage, const ModelConfig& config,
                                                const std::string& model_file) {
  if (model_file == "none") return std::nullopt;
  if (model_file.empty()) return find_architecture(config.model_type());
  try {
    return users_architecture(model_file, storage.read_text(model_file));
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

Checkpoint open_checkpoint(Storage& storage, const std::string& path, const OpenSettings& settings,
                           const LayoutChoice& choose_layout) {
  Catalog catalog = open_catalog(storage, path);
  if (catalog.is_diff) {
    throw refusal(printable(path),
                  ": holds differences, not weights; load their base with --overlay ",
                  printable(path));
  }
  const ModelConfig config = read_config(storage, catalog);
  std::optional<Model> model;
  const std::optional<Architecture> architecture =
      settings.model.empty() && !catalog.architecture.empty()
          ? users_architecture(path_join(catalog.folder, kManifestName), catalog.architecture)
          : choose_architecture(storage, config, settings.model);
  if (architecture) {
    model = build_model(*architecture, config, [&](const std::string& name) {
      return stored_rows(storage, catalog, *architecture, name);
    });
  }
  Checkpoint checkpoint = understand(storage, std::move(catalog), config, std::move(model));
  const std::string layout =
      choose_layout ? choose_layout(checkpoint).value_or(settings.layout) : settings.layout;
  relayout(checkpoint, layout);
  for (const std::string& overlay_path : settings.overlays) {
    within("--overlay " + printable(overlay_path), [&] {
      Catalog top_catalog = open_catalog(storage, overlay_path);
      const bool is_diff = top_catalog.is_diff;
      Checkpoint top = understand(storage, std::move(top_catalog), config, checkpoint.model);
      if (top.model && (top.layout != checkpoint.layout || layout != "native"))
        relayout(top, checkpoint.layout);
      apply_overlay(checkpoint, std::move(top), is_diff);
    });
  }
  return checkpoint;
}

std::string missing_tensors_warning(const Checkpoint& checkpoint) {
  if (checkpoint.missing.empty()) return "";
  return cat("the checkpoint lacks ", counted(std::ssize(checkpoint.missing), "tensor"),
             " that the model has: ", printable(join(checkpoint.missing, ", ", 4)),
             checkpoint.other_sets.empty()
                 ? ""
                 : "; not read: " + printable(join(checkpoint.other_sets, ", ", 4)));
}

std::vector<std::string> warnings_of(const Checkpoint& checkpoint) {
  std::vector<std::string> warnings = checkpoint.overlay_warnings;
  if (!checkpoint.missing.empty()) warnings.push_back(missing_tensors_warning(checkpoint));
  return warnings;
}

std::string no_architecture_advice(const Checkpoint& checkpoint) {
  const std::string type = checkpoint.config.model_type();
  const std::string cause =
      checkpoint.config.path().empty()
          ? cat(printable(checkpoint.folder), " has no config.json or params.json; add it, or")
          : cat("no architecture is in use for ",
                type.empty() ? printable(checkpoint.config.path())
                             : "model_type " + in_quotes(type),
                ";");
  return cause +
         " describe the model in a file and pass it with --model (see docs/adding-a-model.md)";
}

}  // namespace tpload
