#pragma once

#include <mpi.h>

#include <memory>

#include "transport/peers.h"

namespace tpload {

/// Collective over `comm`, which is duplicated and otherwise left alone. Letters travel in parts of
/// at most `letter_part_bytes`, since MPI counts in `int`.
std::unique_ptr<Peers> connect_mpi(MPI_Comm comm, double timeout_seconds,
                                   int64_t letter_part_bytes = 256 * kMiB);

}  // namespace tpload
