#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "core/environment.h"
#include "core/poll_until.h"
#include "meeting.h"
#include "misuse.h"
#include "streams.h"

using namespace tpload::stand_in;

namespace tpload::stand_in {

struct NcclGroup {
  ncclComm* comm = nullptr;
  CUstream_st* stream = nullptr;
  int messages = 0;
  std::map<int, Meeting> meetings;  ///< By peer; those that are not over.
};

}  // namespace tpload::stand_in

struct ncclComm {
  enum class State { starting, ready, launching, finalizing, finalized, gone };

  int device;
  int rank;
  int size;
  std::unique_ptr<SocketMesh> mesh;
  bool blocking = false;
  std::string fault = tpload::environment("TPLOAD_STAND_IN_NCCL").value_or("");
  State state = State::starting;
  int polls = 0;
  bool lost_peer = false;
  std::deque<std::shared_ptr<NcclGroup>> groups;  ///< Unfinished, oldest first.
  NcclGroup farewell;

  void enter(State next) {
    state = next;
    polls = 0;
  }

  void require_ready(std::string_view call) const {
    if (state != State::ready) misuse(call, " was called before the communicator was ready");
    if (device != current_device()) misuse(call, " was called with the wrong current device");
  }

  /// As with NCCL's kernels, a group that has lost a peer hangs until it is aborted.
  bool advance(NcclGroup& group) {
    for (auto entry = group.meetings.begin(); entry != group.meetings.end();) {
      const Meeting::Progress progress = entry->second.advance(*mesh, entry->first);
      lost_peer |= progress == Meeting::Progress::peer_gone;
      entry = progress == Meeting::Progress::done ? group.meetings.erase(entry) : std::next(entry);
    }
    return group.meetings.empty();
  }

  void retire(NcclGroup& group) {
    group.comm = nullptr;
    group.meetings.clear();
    --nccl_groups_in_flight(device);
  }

  void launch(const std::shared_ptr<NcclGroup>& group) {
    group->stream->awaits_nccl_launch = false;
    group->stream->push([group] {
      ncclComm* const comm = group->comm;
      if (comm == nullptr) return true;
      if (comm->groups.front() != group || !comm->advance(*group)) return false;
      comm->retire(*group);
      comm->groups.pop_front();
      return true;
    });
  }

  ncclResult_t poll() {
    if (state == State::gone) misuse("a communicator was used after it was destroyed or aborted");
    if (fault == "refuse") return ncclSystemError;
    if (fault == "hang") return ncclInProgress;
    if (lost_peer) return ncclRemoteError;
    if (state == State::ready || state == State::finalized) return ncclSuccess;
    if (polls < kPollsBeforeProgress) {
      ++polls;
      return ncclInProgress;
    }
    if (state == State::starting && !mesh->connect_some()) return ncclInProgress;
    if (state == State::finalizing && !advance(farewell)) return ncclInProgress;
    if (state == State::launching) launch(groups.back());
    enter(state == State::finalizing ? State::finalized : State::ready);
    return ncclSuccess;
  }

  void end(std::string_view how) {
    if (state == State::gone) misuse("a communicator was ended twice");
    state = State::gone;
    mesh.reset();
    log(how);
  }

  void log(std::string_view event) const {
    if (const auto file = tpload::environment("TPLOAD_STAND_IN_LOG"))
      std::ofstream(*file, std::ios::app) << tpload::cat(event, " ", rank, "\n");
  }
};

namespace {

thread_local std::optional<NcclGroup> open_group;

Meeting& join_open_group(ncclDataType_t datatype, int peer, ncclComm_t comm, cudaStream_t stream) {
  if (!open_group) misuse("a send or a receive was made outside a group");
  comm->require_ready("ncclSend or ncclRecv");
  if (datatype != ncclUint8) misuse("weights must travel as ncclUint8");
  if (peer < 0 || peer >= comm->size || peer == comm->rank) {
    misuse("rank ", comm->rank, " of ", comm->size, " named rank ", peer, " as its peer");
  }
  CUstream_st* const queue = &usable_stream(stream);
  if (open_group->comm != nullptr && (open_group->comm != comm || open_group->stream != queue)) {
    misuse("one group spans several streams or communicators");
  }
  if (++open_group->messages > 100) misuse("a group has more than 100 messages, which can hang");
  open_group->comm = comm;
  open_group->stream = queue;
  return open_group->meetings[peer];
}

/// Never freed, so that a use after its end is caught.
ncclComm_t new_communicator(const ncclUniqueId& id, int rank, int size) {
  const auto lock = lock_gpus();
  static auto& all = *new std::deque<ncclComm>;
  if (open_group) misuse("a communicator was made inside a group");
  if (rank < 0 || rank >= size) misuse("there is no rank ", rank, " of ", size);
  return &all.emplace_back(ncclComm{current_device(), rank, size,
                                    std::make_unique<SocketMesh>(id.internal, rank, size)});
}

/// By NCCL's default buffer sizes, on hosts of 8 GPUs.
void require_small_buffers(int max_ctas, int ranks) {
  const int64_t channels = max_ctas == NCCL_CONFIG_UNDEF_INT ? 32 : max_ctas;
  const int64_t mebibytes = 12 * channels * std::min(ranks - 1, 7);
  if (mebibytes > 336) misuse("NCCL's buffers would take ", mebibytes, " MiB of the GPU");
}

/// Other threads go on meanwhile.
void block_until(const std::function<bool()>& done) {
  const bool ended = tpload::poll_until(100, [&] {
    const auto lock = lock_gpus();
    return done();
  });
  if (!ended) misuse("a blocking call of NCCL never ended");
}

ncclResult_t attribute(ncclComm_t comm, int value, int* result) {
  const auto lock = lock_gpus();
  if (comm->state != ncclComm::State::ready) return ncclInvalidArgument;
  *result = value;
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError       ? "remote process exited or there was a network error"
         : result == ncclInvalidArgument ? "invalid argument"
                                         : "unhandled system error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  tpload::cat("tpload-stand-in-", getpid(), "-", std::hexfloat, tpload::now())
      .copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0) misuse("a blocking communicator cannot be aborted safely");
  require_small_buffers(config->maxCTAs, nranks);
  *comm = new_communicator(id, rank, nranks);
  (*comm)->log("init");
  return ncclInProgress;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId id, int rank) {
  *comm = new_communicator(id, rank, nranks);
  (*comm)->blocking = true;
  block_until([&] { return (*comm)->poll() == ncclSuccess; });
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto lock = lock_gpus();
  *state = comm->poll();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return attribute(comm, comm->size, count);
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return attribute(comm, comm->rank, rank);
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return attribute(comm, comm->device, device);
}

ncclResult_t ncclGroupStart() {
  if (open_group) misuse("an earlier group was never closed");
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* sendbuff, std::size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const auto lock = lock_gpus();
  join_open_group(datatype, peer, comm, stream)
      .sends.push_back(device_region(sendbuff, static_cast<std::int64_t>(count)));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* recvbuff, std::size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const auto lock = lock_gpus();
  join_open_group(datatype, peer, comm, stream)
      .receives.push_back(device_region(recvbuff, static_cast<std::int64_t>(count)));
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  auto lock = lock_gpus();
  if (!open_group) misuse("a group was closed that was never opened");
  const auto group = std::make_shared<NcclGroup>(std::move(*open_group));
  open_group.reset();
  ncclComm* const comm = group->comm;
  if (comm == nullptr) return ncclSuccess;
  comm->groups.push_back(group);
  ++nccl_groups_in_flight(comm->device);
  if (!comm->blocking) {
    group->stream->awaits_nccl_launch = true;
    comm->enter(ncclComm::State::launching);
    return ncclInProgress;
  }
  // NCCL blocks here until the peers that it must connect to have come. Any group may be such.
  comm->launch(group);
  const int64_t position = group->stream->queued;
  lock.unlock();
  block_until([&] { return group->stream->run_to(position); });
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const auto lock = lock_gpus();
  comm->require_ready("ncclCommFinalize");
  if (!comm->groups.empty()) misuse("ncclCommFinalize was called with a group in flight");
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer != comm->rank) comm->farewell.meetings.try_emplace(peer);
  }
  comm->enter(ncclComm::State::finalizing);
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto lock = lock_gpus();
  if (comm->state != ncclComm::State::finalized) {
    misuse("ncclCommDestroy was called before ncclCommFinalize had ended");
  }
  comm->end("destroy");
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const auto lock = lock_gpus();
  for (const auto& group : comm->groups) {
    group->stream->awaits_nccl_launch = false;
    comm->retire(*group);
  }
  comm->end("abort");
  return ncclSuccess;
}
