#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// The config to plan from, if `path` is one, or is a folder with one and no weights yet.
std::optional<std::string> config_without_weights(Storage& storage, const std::string& path);

/// The checkpoint that a config promises: one safetensors file with the architecture's tensors, in
/// the config's dtype. Its pieces lie in no real file.
Checkpoint imagine_checkpoint(Storage& storage, const std::string& config_path,
                              const OpenSettings& settings);

}  // namespace tpload
