#include "transport/nccl/nccl_transport.h"

#include <nccl.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <thread>
#include <utility>

#include "core/errors.h"
#include "core/poll_until.h"
#include "device/cuda/handles.h"

namespace tpload {
namespace {

constexpr int kOldestNccl = NCCL_VERSION(2, 19, 0);
constexpr double kFinishSeconds = 60;

/// A non-blocking communicator answers ncclInProgress, which is no error.
void check_nccl(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string detail = ncclGetLastError(nullptr);
  throw failure(what, " failed: ", ncclGetErrorString(result),
                detail.empty() ? "" : cat(" (", detail, ")"),
                "; run with NCCL_DEBUG=WARN for the cause, and under Slurm try --gpu-bind=none, "
                "since ranks that cannot see each other's GPUs may fail to connect");
}

int nccl_version_code() {
  int code = 0;
  check_nccl(ncclGetVersion(&code), "ncclGetVersion");
  return code;
}

void require_supported_nccl() {
  const int code = nccl_version_code();
  if (code < kOldestNccl || code / 10000 != NCCL_MAJOR) {
    throw failure("NCCL ", loaded_nccl_version(), " is loaded, but tpload was built for ",
                  NCCL_MAJOR, ".", NCCL_MINOR, "; take the other NCCL out of LD_LIBRARY_PATH");
  }
}

/// ncclCommAbort itself can hang, so it runs on a thread that can be left behind.
bool abort_within(double seconds, int device, ncclComm_t comm) {
  const auto result = std::make_shared<std::atomic<ncclResult_t>>(ncclInProgress);
  std::thread aborter([=] {
    cudaSetDevice(device);  // The abort is worth trying even if this fails.
    *result = ncclCommAbort(comm);
  });
  if (poll_until(seconds, [&] { return *result != ncclInProgress; })) {
    aborter.join();
  } else {
    aborter.detach();
  }
  return *result == ncclSuccess;
}

struct Group {
  std::vector<Message> sends;
  std::vector<Message> receives;
  PendingPtr finished;  ///< Set once NCCL has put the group on the stream.
};

/// A communicator and its stream. It takes one call at a time, so groups queue until it is free.
class Communicator {
 public:
  Communicator(int device, const ncclUniqueId& id, int rank, int size)
      : device_(device), stream_(device), owned_(true) {
    const DeviceGuard guard(device_);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // Only a non-blocking communicator can be aborted safely.
    check_nccl(ncclCommInitRankConfig(&comm_, size, id, rank, &config), "starting NCCL");
  }
  Communicator(int device, ncclComm_t borrowed)
      : device_(device), stream_(device), owned_(false), comm_(borrowed) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() = default;

  void submit(std::shared_ptr<Group> group) {
    waiting_.push_back(std::move(group));
    pump();
  }

  /// Launches what can be launched, and throws if NCCL has met an error.
  void pump() {
    const DeviceGuard guard(device_);
    while (is_free()) {
      if (launching_) std::exchange(launching_, nullptr)->finished = stream_.mark();
      if (waiting_.empty()) return;
      launching_ = std::move(waiting_.front());
      waiting_.pop_front();
      launch(*launching_);
    }
  }

  void finish() {
    if (comm_ == nullptr) return;
    if (owned_) {
      const DeviceGuard guard(device_);
      wait_until_free();
      check_nccl(ncclCommFinalize(comm_), "ncclCommFinalize");
      wait_until_free();
      check_nccl(ncclCommDestroy(std::exchange(comm_, nullptr)), "ncclCommDestroy");
    }
    comm_ = nullptr;
  }

  bool abandon() noexcept {
    if (comm_ == nullptr) return buffers_released_;
    const double deadline = now() + kGiveUpSeconds;
    try {
      // A borrowed communicator that is still launching a group may yet touch its buffers.
      const bool stopped =
          owned_ ? abort_within(kGiveUpSeconds, device_, comm_)
                 : poll_until(kGiveUpSeconds, [&] { return !launching_ || is_free(); });
      buffers_released_ =
          stopped && poll_until(deadline - now(), [&] { return stream_.is_idle(); });
    } catch (const std::exception&) {
      buffers_released_ = false;
    }
    comm_ = nullptr;
    return buffers_released_;
  }

 private:
  bool is_free() {
    if (comm_ == nullptr) throw failure("the NCCL connection was used after it was closed");
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
    check_nccl(state, "communication over NCCL");
    return state == ncclSuccess;
  }

  void wait_until_free() {
    if (!poll_until(kFinishSeconds, [&] { return is_free(); })) {
      throw failure("NCCL did not shut down within ", kFinishSeconds,
                    " s; check that every rank is alive, or run with NCCL_DEBUG=WARN");
    }
  }

  void launch(const Group& group) {
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    try {
      for (const auto& [peer, data, bytes] : group.receives) {
        check_nccl(ncclRecv(data, bytes, ncclUint8, peer, comm_, stream_.get()), "ncclRecv");
      }
      for (const auto& [peer, data, bytes] : group.sends) {
        check_nccl(ncclSend(data, bytes, ncclUint8, peer, comm_, stream_.get()), "ncclSend");
      }
    } catch (...) {
      ncclGroupEnd();  // An open group would swallow this thread's later calls, torch's too.
      throw;
    }
    check_nccl(ncclGroupEnd(), "ncclGroupEnd");
  }

  int device_;
  Stream stream_;
  bool owned_;
  ncclComm_t comm_ = nullptr;
  bool buffers_released_ = true;
  std::deque<std::shared_ptr<Group>> waiting_;
  std::shared_ptr<Group> launching_;
};

class NcclExchange final : public Pending {
 public:
  NcclExchange(std::shared_ptr<Communicator> communicator, std::shared_ptr<Group> group)
      : communicator_(std::move(communicator)), group_(std::move(group)) {}

  bool done() override {
    if (done_) return true;
    // NCCL's kernels also end on an error, so its state is read after the event.
    const bool ended = group_->finished && group_->finished->done();
    communicator_->pump();
    done_ = ended;
    return done_;
  }

 private:
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Group> group_;
  bool done_ = false;
};

class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(std::shared_ptr<Communicator> communicator)
      : communicator_(std::move(communicator)) {}
  ~NcclTransport() override { communicator_->abandon(); }

  std::string name() const override { return "nccl"; }

  PendingPtr exchange(std::vector<Message> sends, std::vector<Message> receives) override {
    if (sends.empty() && receives.empty()) return nullptr;
    auto group = std::make_shared<Group>(Group{std::move(sends), std::move(receives)});
    communicator_->submit(group);
    return std::make_unique<NcclExchange>(communicator_, std::move(group));
  }

  void finish() override { communicator_->finish(); }
  bool abandon() noexcept override { return communicator_->abandon(); }

 private:
  std::shared_ptr<Communicator> communicator_;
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
  std::memcpy(unique_id.internal, id.data(), id.size());
  return std::make_unique<NcclTransport>(
      std::make_shared<Communicator>(device, unique_id, rank, size));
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
  return std::make_unique<NcclTransport>(std::make_shared<Communicator>(device, comm));
}

}  // namespace tpload
