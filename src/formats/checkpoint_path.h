#pragma once

#include <string>

namespace tpload {

/// The path that a user's CKPT stands for on this host. A model id such as "org/name@revision"
/// gives its snapshot in the local Hugging Face cache, if there is one.
std::string resolve_checkpoint_path(const std::string& checkpoint);

}  // namespace tpload
