#pragma once

#include <string>
#include <vector>

// What tools in Python ask of architecture files, so that they need not interpret them.

namespace tpload {

/// By name, what each built-in architecture holds, with all that it inherits.
std::string outlines_json();

/// What a file makes of a config alone. By layout, "hf" and "hf5_module", each tensor that a
/// checkpoint is to have: its name, shape, split, tie, experts and unsplittable module.
std::string unrolled_json(const std::string& architecture, const std::string& config);

}  // namespace tpload
