#include "backends/cuda/nccl/communicator.h"

#include <limits>

#include "core/errors.h"
#include "core/poll_until.h"

namespace tpload {
namespace {

/// NCCL takes 12 MiB of GPU memory for each channel to each peer on the same host, and connects
/// each on its own. Its default over NVLink, 32 channels, comes to 2.6 GiB among 8 GPUs. This is as
/// many as the default staging leaves room for in 512 MiB.
int channels_for(int ranks) { return ranks <= 4 ? 8 : 4; }

}  // namespace

void check_nccl(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string detail = ncclGetLastError(nullptr);
  throw failure(
      what, " failed: ", ncclGetErrorString(result),
      detail.empty() ? "" : cat(" (", printable(detail), ")"),
      detail.find("out of memory") != std::string::npos
          ? "; leave NCCL more room on the GPU with --reserve or a lower --staging"
          : "; run with NCCL_DEBUG=WARN for the cause, and under Slurm add "
            "--gpu-bind=none, since --gpus-per-task hides the ranks' GPUs from each other");
}

void Communicator::start(const ncclUniqueId& id, int rank, int size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;  // Only a non-blocking communicator can be aborted safely.
  config.maxCTAs = channels_for(size);
  check_nccl(ncclCommInitRankConfig(&comm_, size, id, rank, &config), "starting NCCL");
}

bool Communicator::is_free() {
  ncclResult_t state = ncclSuccess;
  check_nccl(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
  check_nccl(state, owned_ && !has_started_ ? "starting NCCL" : "communication over NCCL");
  if (state != ncclSuccess) return false;
  has_started_ = true;
  launching_ = false;
  return true;
}

void Communicator::launch(const MessageGroup& group) {
  check_nccl(ncclGroupStart(), "ncclGroupStart");
  try {
    for (const auto& [peer, data, bytes] : group.receives)
      check_nccl(ncclRecv(data, bytes, ncclUint8, peer, comm_, stream_.get()), "ncclRecv");
    for (const auto& [peer, data, bytes] : group.sends)
      check_nccl(ncclSend(data, bytes, ncclUint8, peer, comm_, stream_.get()), "ncclSend");
  } catch (...) {
    ncclGroupEnd();  // An open group would swallow the abort.
    throw;
  }
  const ncclResult_t result = ncclGroupEnd();
  launching_ = result == ncclInProgress;
  check_nccl(result, "communication over NCCL");
}

void Communicator::close(const std::function<bool()>& gives_up) {
  if (!owned_) return;
  const auto becomes_free = [&] {
    poll_until(std::numeric_limits<double>::infinity(), [&] { return gives_up() || is_free(); });
    return !gives_up();
  };
  if (!becomes_free()) return;
  check_nccl(ncclCommFinalize(comm_), "ncclCommFinalize");
  if (becomes_free()) check_nccl(ncclCommDestroy(std::exchange(comm_, nullptr)), "ncclCommDestroy");
}

bool Communicator::abort() noexcept {
  if (!owned_) return !launching_;
  return comm_ == nullptr || ncclCommAbort(std::exchange(comm_, nullptr)) == ncclSuccess;
}

}  // namespace tpload
