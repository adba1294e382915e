#pragma once

#include <mutex>

#include "pipeline/hardware/hardware.h"

namespace tpload {

/// A communicator of our own, and whom it connects.
struct NcclConnection {
  std::string id;
  int gpu = 0;
  int rank = 0;
  int size = 0;
  std::unique_ptr<Transport> transport;
};

/// Holds a process's latest communicator between calls, which may be on several threads.
class NcclKeeper {
 public:
  /// Whoever gets a connection has it alone.
  NcclConnection swap(NcclConnection connection) {
    const std::lock_guard lock(mutex_);
    return std::exchange(kept_, std::move(connection));
  }

 private:
  std::mutex mutex_;
  NcclConnection kept_;
};

/// The libraries' own. It is never destroyed: by then CUDA may have shut down.
NcclKeeper& process_nccl_keeper();

/// Collective: a new communicator over the job's ranks.
NcclConnection connect_gpus(Job& job, GpuRuntime& runtime, int gpu);

/// The way between a job's GPUs: the caller's communicator, one kept from an earlier call, or a new
/// one. The arguments outlive it.
class GpuLink {
 public:
  /// Collective.
  GpuLink(Job& job, const Hardware& hardware, void* callers_communicator);
  ~GpuLink();
  GpuLink(const GpuLink&) = delete;
  GpuLink& operator=(const GpuLink&) = delete;

  /// Whether an exchange would not have to wait for NCCL's start.
  bool is_up() const { return borrowed_ != nullptr || connection_.transport != nullptr; }

  /// Collective. `finish` follows it.
  Transport& connect();

  /// Collective, once every rank's exchanges are done. A link that gets no such call is not kept.
  void finish();

 private:
  Job& job_;
  const Hardware& hardware_;
  NcclKeeper* keeper_;
  void* borrowed_;
  NcclConnection connection_;
  std::unique_ptr<Transport> for_one_plan_;
  bool in_use_ = false;
};

}  // namespace tpload
