#pragma once

#include "api/weights.h"

namespace tpload {

/// A load under a device map, for a model that has no memory yet and takes the loaded tensors.
struct Mapped {
  Loaded loaded;

  /// By slot: the name of its tensor, which is among the loaded ones unless it went to disk, and
  /// that tensor's dtype. Empty for a slot that is left alone.
  std::vector<std::optional<std::pair<std::string, std::string>>> sources;

  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// Collective, inside `Job::run`.
Mapped load_mapped(Job& job, const std::string& path, const Options& options,
                   const Recipient& recipient, const Caller& caller);

}  // namespace tpload
