#pragma once

#include <nccl.h>

#include <functional>

#include "backends/cuda/handles.h"
#include "backends/cuda/nccl/groups.h"

namespace tpload {

/// Throws unless `result` is a success, or the ncclInProgress of a non-blocking communicator.
void check_nccl(ncclResult_t result, std::string_view what);

/// An NCCL communicator and its stream. One thread makes all calls but the constructor's, with the
/// communicator's GPU as its current one. Any of them may block.
class Communicator {
 public:
  /// Without a `borrowed` one, `start` makes its own.
  Communicator(int device, ncclComm_t borrowed)
      : stream_(device), owned_(borrowed == nullptr), comm_(borrowed) {}

  void start(const ncclUniqueId& id, int rank, int size);

  /// Whether NCCL has finished the latest call, and takes another. Throws if it has met an error.
  bool is_free();

  /// One group. It is on the stream only once the communicator is free again.
  void launch(const MessageGroup& group);

  const Stream& stream() const { return stream_; }

  /// After the last group has ended. It leaves the communicator to `abort` once `gives_up` holds.
  void close(const std::function<bool()>& gives_up);

  /// Whether NCCL will put nothing more on the stream. A borrowed communicator is left alone.
  bool abort() noexcept;

 private:
  Stream stream_;
  bool owned_;
  ncclComm_t comm_;
  bool has_started_ = false;
  bool launching_ = false;
};

}  // namespace tpload
