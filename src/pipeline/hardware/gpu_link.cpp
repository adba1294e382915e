#include "pipeline/hardware/gpu_link.h"

namespace tpload {

NcclKeeper& process_nccl_keeper() {
  static auto* const keeper = new NcclKeeper;
  return *keeper;
}

NcclConnection connect_gpus(Job& job, GpuRuntime& runtime, int gpu) {
  const std::string id = job.broadcast(job.rank() == 0 ? runtime.new_nccl_id() : "");
  return {id, gpu, job.rank(), job.size(), runtime.connect(gpu, id, job.rank(), job.size())};
}

GpuLink::GpuLink(Job& job, const Hardware& hardware, void* callers_communicator)
    : job_(job),
      hardware_(hardware),
      keeper_(hardware.caller.nccl_keeper),
      borrowed_(callers_communicator) {
  if (hardware.runtime == nullptr || job.size() == 1) return;
  NcclConnection kept = keeper_ != nullptr ? keeper_->swap({}) : NcclConnection();
  const bool fits = kept.gpu == hardware.gpu && kept.rank == job.rank() && kept.size == job.size();
  const std::string common_id = job.reduce(fits ? kept.id : "", [](const auto& ids) {
    return std::ranges::count(ids, ids.front()) == std::ssize(ids) ? ids.front() : "";
  });
  if (!common_id.empty()) {
    connection_ = std::move(kept);
  } else if (kept.transport) {
    keeper_->swap(std::move(kept));
  }
}

GpuLink::~GpuLink() {
  if (connection_.transport && !in_use_) keeper_->swap(std::move(connection_));
}

Transport& GpuLink::connect() {
  in_use_ = true;
  GpuRuntime& runtime = *hardware_.runtime;
  if (borrowed_ != nullptr)
    return *(for_one_plan_ = runtime.borrow(hardware_.gpu, borrowed_, job_.rank(), job_.size()));
  if (keeper_ == nullptr)
    return *(for_one_plan_ = connect_gpus(job_, runtime, hardware_.gpu).transport);
  if (!connection_.transport) {
    keeper_->swap({});  // Another job's, whose buffers would double NCCL's share of the GPU.
    connection_ = connect_gpus(job_, runtime, hardware_.gpu);
  }
  return *connection_.transport;
}

void GpuLink::finish() {
  if (for_one_plan_) for_one_plan_->finish();
  in_use_ = false;
}

}  // namespace tpload
