#include <nccl.h>
#include <unistd.h>

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "core/clock.h"
#include "meeting.h"
#include "misuse.h"
#include "streams.h"

using namespace tpload::stand_in;

namespace tpload::stand_in {

struct NcclGroup {
  ncclComm* comm = nullptr;
  CUstream_st* stream = nullptr;
  std::map<int, Meeting> meetings;  ///< By peer; those that are not over.
};

}  // namespace tpload::stand_in

struct ncclComm {
  enum class State { starting, ready, launching, finalizing, finalized };

  int device;
  int rank;
  int size;
  SocketMesh mesh;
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
      const Meeting::Progress progress = entry->second.advance(mesh, entry->first);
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
    if (lost_peer) return ncclRemoteError;
    if (state == State::ready || state == State::finalized) return ncclSuccess;
    if (polls < kPollsBeforeProgress) {
      ++polls;
      return ncclInProgress;
    }
    if (state == State::starting && !mesh.connect_some()) return ncclInProgress;
    if (state == State::finalizing && !advance(farewell)) return ncclInProgress;
    if (state == State::launching) launch(groups.back());
    enter(state == State::finalizing ? State::finalized : State::ready);
    return ncclSuccess;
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
  open_group->comm = comm;
  open_group->stream = queue;
  return open_group->meetings[peer];
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) {
  return "remote process exited or there was a network error";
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
  if (open_group) misuse("a communicator was made inside a group");
  if (rank < 0 || rank >= nranks) misuse("there is no rank ", rank, " of ", nranks);
  *comm = new ncclComm{current_device(), rank, nranks, SocketMesh(id.internal, rank, nranks)};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto lock = lock_gpus();
  *state = comm->poll();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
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
  const auto lock = lock_gpus();
  if (!open_group) misuse("a group was closed that was never opened");
  const auto group = std::make_shared<NcclGroup>(std::move(*open_group));
  open_group.reset();
  if (group->comm == nullptr) return ncclSuccess;
  group->stream->awaits_nccl_launch = true;
  group->comm->groups.push_back(group);
  group->comm->enter(ncclComm::State::launching);
  ++nccl_groups_in_flight(group->comm->device);
  return ncclInProgress;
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
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const auto lock = lock_gpus();
  for (const auto& group : comm->groups) {
    group->stream->awaits_nccl_launch = false;
    comm->retire(*group);
  }
  delete comm;
  return ncclSuccess;
}
