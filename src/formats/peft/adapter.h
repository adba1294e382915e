#pragma once

#include "formats/catalog.h"
#include "store/storage.h"

namespace tpload {

/// What a PEFT LoRA does to one tensor of its base.
struct TensorChange {
  /// In the order in which peft applies them.
  enum class Kind : std::uint8_t {
    overwrite,  ///< New values, for all tensors of a tie: a bias, or a saved base embedding.
    own_copy,   ///< New values that end a tie: one of `modules_to_save`.
    addition,
  };

  Kind kind = Kind::addition;
  std::string name;  ///< In the base model.
  Dims shape;

  /// Over the whole shape; none if that is empty. An addition has one: a sum that lacks its first
  /// term.
  std::vector<Piece> pieces;
  DType dtype = DType::float32;
};

struct Adapter {
  std::vector<SourceFile> files;
  std::vector<TensorChange> changes;  ///< In the order of their kinds.

  /// Tied tensors were trained as one, and the changes to each of them are the same change.
  bool keeps_ties = false;

  std::vector<std::string> skipped;       ///< Stored objects that are not tensors.
  std::vector<std::string> unknown_keys;  ///< Of its config; they are all off.
};

/// `path` is the folder that peft saved, or the weight file in it. Pieces number the files from
/// `first_file` on. The base's `model_type` tells which of its weights lie as [in, out].
Adapter read_adapter(Storage& storage, const std::string& path, int first_file,
                     const std::string& model_type);

}  // namespace tpload
