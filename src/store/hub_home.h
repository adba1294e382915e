#pragma once

#include <optional>
#include <string>

// Where huggingface_hub keeps things, given this process's environment.

namespace tpload {

/// The folder of a revision of "org/name", if it is in the cache.
std::optional<std::string> cached_snapshot(const std::string& repository, std::string revision);

/// What `hf auth login` writes.
std::string hub_token_file();

/// "~/name" or "$HOME/name", as Python's tools read them in a setting.
std::string expanded_path(const std::string& path);

}  // namespace tpload
