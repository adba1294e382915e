#pragma once

#include "api/slot.h"
#include "load/source.h"

namespace tpload {

/// Collective. The layout of transformers' that has more of the model's names than the checkpoint's
/// own does, if there is one and the options name none.
std::optional<std::string> better_layout(Source& source, const Recipient& recipient);

}  // namespace tpload
