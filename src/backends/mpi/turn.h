#pragma once

#include <mpi.h>

namespace tpload {

/// One call's sole use of a communicator in this process. Ranks pair their calls by their order,
/// which threads do not keep, so the first of two calls that overlap is as suspect as the second.
class Turn {
 public:
  /// Waits for the calls before it, so that the other ranks can be told of an overlap. It makes no
  /// call to MPI.
  Turn(MPI_Comm comm, double timeout_seconds);
  ~Turn();
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  MPI_Comm communicator() const { return comm_; }
  void require_no_overlap() const;

 private:
  MPI_Comm comm_;
  bool overlaps_ = false;
};

}  // namespace tpload
