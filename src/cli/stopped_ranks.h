#pragma once

#include <vector>

namespace tpload {

/// Of the ranks that this process's own parent started, those that a signal or a debugger has
/// stopped, in order. It asks /proc, for when MPI cannot say who is missing.
std::vector<int> find_stopped_ranks(int job_size);

}  // namespace tpload
