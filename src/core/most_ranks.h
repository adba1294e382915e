#pragma once

namespace tpload {

/// Of a mesh, in a job or in a saved folder.
inline constexpr int kMostRanks = 1 << 20;

}  // namespace tpload
