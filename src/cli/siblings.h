#pragma once

#include <vector>

namespace tpload {

/// The ranks that this process's own parent started, in order, this one included.
struct Siblings {
  std::vector<int> awake;
  std::vector<int> stopped;  ///< By a signal or a debugger.
};

/// Asks /proc, for when MPI cannot say who is missing. Ranks lie below `job_size`.
Siblings find_siblings(int job_size);

}  // namespace tpload
