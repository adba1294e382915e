#pragma once

#include "formats/catalog.h"
#include "model/model.h"
#include "store/storage.h"

namespace tpload {

/// A whole, unpadded tensor, however it is spread over files. Its pieces cover it exactly once.
struct LogicalTensor {
  std::string name;
  DType dtype = DType::uint8;
  Dims shape;
  std::vector<Piece> pieces;

  /// Other shards' copies of the same elements. They are never loaded, and may differ a little.
  std::vector<Piece> spare_copies;

  int rule = -1;                           ///< An index into the model's tensors, if one matches.
  std::shared_ptr<const SplitRule> split;  ///< Null if every rank holds all of it.

  struct Tie {
    std::string name;
    int rule = -1;
  };
  std::vector<Tie> ties;  ///< The other tensors that share this one's memory.

  std::optional<ModelTensor::Expert> expert;
  bool stacks_experts = false;

  /// A scale or the like, which is never cast.
  bool is_quantized_part = false;

  /// An overlay or an adapter has it, and neither the checkpoint below nor its architecture does.
  bool is_added_by_overlay = false;

  int64_t bytes() const { return shape.product() * width(dtype); }
};

/// A tensor with the shape and the rules of `described`, and no pieces yet.
LogicalTensor described_tensor(const ModelTensor& described, std::string name, DType dtype);

/// A catalog, understood through its architecture.
struct Checkpoint {
  std::string format;
  std::string folder;
  std::vector<SourceFile> files;
  int saved_tp = 1;
  std::vector<std::string> other_sets;

  ModelConfig config;
  std::optional<Model> model;
  std::string layout;  ///< Empty without a model.
  std::string misfit;  ///< Why the built-in architecture of its type was set aside, if it was.

  /// What `--dtype auto` means, and where that was found. Empty if no tensor can be cast.
  std::optional<DType> dtype;
  std::string dtype_source;

  /// Whether each tensor was saved in the dtype chosen for it, which `auto` then keeps.
  bool dtypes_settled = false;

  std::vector<LogicalTensor> tensors;  ///< In the model's order; those without a rule come last.

  /// Digests that the checkpoint records, by the names of its Hugging Face tensors.
  std::map<std::string, std::string> recorded_digests;

  std::vector<std::string> skipped;
  std::vector<std::string> missing;  ///< The model expects these, and the files lack them.
  std::vector<std::string> settings_warnings;
  std::vector<std::string> overlay_warnings;  ///< About adapters too.

  /// Whether it is the source of a transfer, whose files are ranks' memory.
  bool is_live = false;
  const char* noun() const { return is_live ? "source" : "checkpoint"; }

  int64_t bytes() const;
};

/// `model_file` is a user's architecture, a built-in one's name, "none", or empty to detect one.
std::optional<Architecture> choose_architecture(Storage& storage, const ModelConfig& config,
                                                const std::string& model_file);

struct OpenSettings {
  std::string model;  ///< As `choose_architecture` takes it.
  std::string layout = "native";
  std::vector<std::string> overlays;
  std::vector<std::string> adapters;
};

/// Sees a checkpoint as it is stored, and may name a layout to take the place of the settings'.
using LayoutChoice = std::function<std::optional<std::string>(const Checkpoint& stored)>;

/// Reads headers, and the few values that checkpoint/copies.h compares.
Checkpoint open_checkpoint(Storage& storage, const std::string& path, const OpenSettings& settings,
                           const LayoutChoice& choose_layout = {});

/// The same for a catalog of tensors in memory. It reads nothing.
Checkpoint open_live(Catalog catalog, const ModelConfig& config, const OpenSettings& settings,
                     const LayoutChoice& choose_layout);

/// Empty if none is missing.
std::string missing_tensors_warning(const Checkpoint& checkpoint);

/// Empty unless the built-in architecture was set aside.
std::string misfit_warning(const Checkpoint& checkpoint);

/// Those two, and those about settings, overlays and adapters.
std::vector<std::string> warnings_of(const Checkpoint& checkpoint);

/// Says that there is no architecture, and how to supply one.
std::string no_architecture_advice(const Checkpoint& checkpoint);

}  // namespace tpload
