#pragma once

#include <mpi.h>

#include <memory>

#include "backends/mpi/turn.h"
#include "transport/peers.h"

namespace tpload {

inline constexpr int64_t kLetterPartBytes = 256 * kMiB;

/// Collective over `comm`, which is duplicated and otherwise left alone. Letters travel in parts of
/// at most `letter_part_bytes`, since MPI counts in `int`.
std::unique_ptr<Peers> connect_mpi(MPI_Comm comm, double timeout_seconds,
                                   int64_t letter_part_bytes = kLetterPartBytes);

/// The same, for a caller that needed the communicator's turn earlier.
std::unique_ptr<Peers> connect_mpi(std::unique_ptr<Turn> turn, double timeout_seconds,
                                   int64_t letter_part_bytes = kLetterPartBytes);

}  // namespace tpload
