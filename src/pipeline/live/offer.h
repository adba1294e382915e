#pragma once

#include "pipeline/fitting/matching.h"

namespace tpload {

// What the error of a failed transfer ends with.
inline constexpr const char* kTargetsUntouched = "No target was written to";
inline constexpr const char* kTargetsWritten =
    "The targets may be partly written; transfer again before they are used";

/// One of a rank's tensors, as a part of a whole one. Ranks whose holdings are equal are replicas.
struct Holding {
  std::vector<std::string> names;  ///< More than one for a tie.
  Dims whole_shape;
  std::vector<HeldPortion> portions;
  View view;  ///< Of the rank's tensor.

  /// Nothing says which part it is, so it is taken for the whole.
  bool is_plain = false;

  auto fields() { return std::tie(names, whole_shape, portions, view, is_plain); }
};

/// What the files of a checkpoint would say about the model. Any of it may be empty.
struct Provenance {
  std::string config_name;
  std::string config;
  std::vector<std::string> quantizer_files;  ///< Each name, then its text.
  std::string architecture;                  ///< The text of an architecture file, or "none".

  // If they are what a load returned, and not a model's own tensors.
  bool was_loaded = false;
  std::string layout;
  std::optional<DType> dtype;

  auto fields() {
    return std::tie(config_name, config, quantizer_files, architecture, was_loaded, layout, dtype);
  }
};

/// What a rank brings to a transfer.
struct Offer {
  std::vector<Holding> holdings;
  std::vector<Slot::Storage> storages;  ///< By holding.
  Provenance provenance;
  std::any owner;  ///< Keeps the tensors alive.
};

}  // namespace tpload
