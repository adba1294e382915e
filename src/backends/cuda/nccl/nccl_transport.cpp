#include "backends/cuda/nccl/nccl_transport.h"

#include <thread>

#include "backends/cuda/nccl/nccl_thread.h"
#include "core/errors.h"
#include "core/poll_until.h"

namespace tpload {
namespace {

constexpr int kOldestNccl = NCCL_VERSION(2, 19, 0);

/// After a load that succeeded, how long NCCL may take to shut down. A thread that is left inside
/// it could crash the process as that exits.
constexpr double kShutDownSeconds = 60;

int nccl_version_code() {
  int code = 0;
  check_nccl(ncclGetVersion(&code), "ncclGetVersion");
  return code;
}

void require_supported_nccl() {
  const int code = nccl_version_code();
  if (code < kOldestNccl || code / 10000 != NCCL_MAJOR) {
    throw failure("NCCL ", loaded_nccl_version(), " is loaded, but tpload was built for ",
                  NCCL_MAJOR, ".", NCCL_MINOR, "; use the NCCL of torch 2.11 or later");
  }
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(int device, int rank, int size, ncclComm_t borrowed,
                std::function<void(Communicator&)> start)
      : rank_(rank),
        size_(size),
        work_(std::make_shared<NcclThread>(device, borrowed)),
        thread_(&NcclThread::run, work_, std::move(start)) {}

  ~NcclTransport() override {
    if (order_ == Order::finish && std::uncaught_exceptions() == 0) await_end(kShutDownSeconds);
    abandon();
    if (work_->has_ended()) {
      thread_.join();
    } else {
      thread_.detach();
    }
  }

  std::string name() const override { return "nccl"; }

  std::string_view own_work() const override {
    return work_->has_started() ? ""
                                : "starting NCCL (under Slurm, try --gpu-bind=none; between hosts, "
                                  "set NCCL_SOCKET_IFNAME to a network that they share)";
  }

  PendingPtr exchange(std::vector<Message> sends, std::vector<Message> receives) override {
    if (order_ != Order::exchange)
      throw failure("the NCCL connection was used after it was closed");
    if (sends.empty() && receives.empty()) return nullptr;
    std::shared_ptr<NcclThread::Group> last;
    for (MessageGroup& messages :
         cut_into_groups({std::move(sends), std::move(receives)}, rank_, size_)) {
      last = std::make_shared<NcclThread::Group>();
      last->messages = std::move(messages);
      work_->submit(last);
    }
    return pending_until([work = work_, last] {
      if (last->done) return true;
      work->throw_if_failed();
      return false;
    });
  }

  /// A slow shutdown goes on in the background, since the job must watch its ranks meanwhile.
  void finish() override {
    if (order_ == Order::exchange) end(Order::finish);
  }

  bool abandon() noexcept override {
    if (order_ != Order::abandon) end(Order::abandon);
    return work_->has_released_buffers();
  }

 private:
  using Order = NcclThread::Order;

  void end(Order order) {
    work_->give(order_ = order);
    await_end(kGiveUpSeconds);
  }

  void await_end(double seconds) const {
    poll_until(seconds, [&] { return work_->has_ended(); });
  }

  int rank_;
  int size_;
  std::shared_ptr<NcclThread> work_;
  std::thread thread_;
  Order order_ = Order::exchange;
};

}  // namespace

std::string loaded_nccl_version() {
  const int code = nccl_version_code();
  const int major_unit = code < 10000 ? 1000 : 10000;
  return cat(code / major_unit, ".", code % major_unit / 100, ".", code % 100);
}

std::string make_nccl_id() {
  require_supported_nccl();
  ncclUniqueId id{};
  check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return {id.internal, sizeof id.internal};
}

std::unique_ptr<Transport> connect_nccl(int device, const std::string& id, int rank, int size) {
  require_supported_nccl();
  ncclUniqueId unique_id{};
  if (id.size() != sizeof unique_id.internal) {
    throw failure("an NCCL id of ", id.size(), " bytes came; run the same build on every rank");
  }
  id.copy(unique_id.internal, id.size());
  return std::make_unique<NcclTransport>(
      device, rank, size, nullptr, [=](Communicator& own) { own.start(unique_id, rank, size); });
}

std::unique_ptr<Transport> borrow_nccl(int device, void* communicator, int rank, int size) {
  require_supported_nccl();
  auto* const comm = static_cast<ncclComm_t>(communicator);
  if (comm == nullptr) throw refusal("the NCCL communicator is null; pass one that is initialised");
  int its_rank = 0;
  int its_size = 0;
  int its_device = 0;
  check_nccl(ncclCommUserRank(comm, &its_rank), "ncclCommUserRank");
  check_nccl(ncclCommCount(comm, &its_size), "ncclCommCount");
  check_nccl(ncclCommCuDevice(comm, &its_device), "ncclCommCuDevice");
  if (its_rank != rank || its_size != size || its_device != device) {
    throw refusal("the NCCL communicator is rank ", its_rank, " of ", its_size,
                  " on cuda:", its_device, ", but the load is rank ", rank, " of ", size,
                  " on cuda:", device, "; pass one over the same ranks, in the same order");
  }
  return std::make_unique<NcclTransport>(device, rank, size, comm, [](Communicator&) {});
}

}  // namespace tpload
