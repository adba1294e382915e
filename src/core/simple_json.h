#pragma once

#include "core/json_events.h"

namespace tpload {

/// A short cut for the JSON of headers and indexes, where the general parser takes half the time of
/// opening a checkpoint with many tensors. Simple JSON has only objects, arrays, whole numbers
/// without a sign, and ASCII strings without escapes, and is well within all limits. For any other
/// text, valid or not, this sends nothing and returns false.
bool read_simple_json(std::string_view text, JsonEvents& events);

}  // namespace tpload
