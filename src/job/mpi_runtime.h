#pragma once

#include <memory>
#include <string>

#include "transport/peers.h"

namespace tpload {

/// The door into libtpload_mpi.so, which is opened only under a launcher.
class MpiRuntime {
 public:
  virtual ~MpiRuntime() = default;

  /// Such as "Open MPI v4.1.4".
  virtual std::string version() const = 0;

  /// Collective over MPI_COMM_WORLD. Starts MPI if nobody has.
  virtual std::unique_ptr<Peers> connect_world(double timeout_seconds) = 0;

  /// Ends MPI if `connect_world` started it and every peer answered to the last.
  virtual void finalize() noexcept = 0;

  /// The same, even if a peer was slow to answer. If that one is gone, it never returns.
  virtual void finalize_regardless() noexcept = 0;
};

}  // namespace tpload

extern "C" tpload::MpiRuntime* tpload_mpi_runtime();
