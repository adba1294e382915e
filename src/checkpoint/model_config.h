#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// "config.json" or "params.json", by what it holds; empty if there is none.
std::string config_file_name(const ModelConfig& config);

inline constexpr const char* kTieKey = "tie_word_embeddings";

/// For a tie that has ended. Otherwise a loader of the result would drop its head.
void declare_untied(ModelConfig& config);

/// The text of a config.json, without any choice among the files that it came with.
std::string portable_config(const ModelConfig& config);

// A converted folder keeps the config that it came with, since params.json can say less than
// config.json. These two use such a file where it fits the model, and else translate. Both are
// collective.

/// Empty if the checkpoint has no config. `head_is_embedding`: the two are the same stored bytes.
std::string hugging_face_config(Storage& storage, const Checkpoint& checkpoint,
                                std::optional<DType> dtype, bool head_is_embedding,
                                std::vector<std::string>& warnings);

/// Refuses a model that Meta's format cannot hold, and warns of settings that it cannot express.
std::string meta_params(Storage& storage, const Checkpoint& checkpoint,
                        std::vector<std::string>& warnings);

}  // namespace tpload
