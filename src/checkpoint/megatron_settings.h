#pragma once

#include "checkpoint/checkpoint.h"

// A Megatron checkpoint loads in its own layout whatever its args say. What no config.json can say
// is noted in the config, so that a saved folder, which has no args, is refused as its source is.

namespace tpload {

/// The key of that note.
inline constexpr const char* kUntranslatedArgs = "untranslated_megatron_args";

/// `given`, with that note where it needs one; or, if it is empty, the config that the args
/// translate to. A catalog without args leaves it as it is.
ModelConfig with_megatron_args(ModelConfig given, const Catalog& catalog,
                               std::vector<std::string>& warnings);

/// Empty if the config has no note.
std::string untranslated_args_warning(const ModelConfig& config);

/// Refuses a config that was made from args, and describes another model than they do.
void require_translated_args(const ModelConfig& config);

/// Refuses weights whose values or rows mean something else in any other family of layouts. A
/// user's own architecture file is trusted to allow for that.
void require_usual_weights(const Checkpoint& checkpoint);

}  // namespace tpload
