#include "backends/mpi/channel.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "core/errors.h"
#include "core/leak.h"
#include "core/poll_until.h"

namespace tpload {
namespace {

std::atomic<bool> peer_was_lost{false};

bool test(MPI_Request& request) {
  int done = 0;
  check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

MPI_Comm duplicate(MPI_Comm parent, double timeout_seconds) {
  const auto comm = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(parent, comm.get(), &request), "MPI_Comm_idup");
  if (!poll_until(timeout_seconds, [&] { return test(request); })) {
    peer_was_lost = true;
    leak(comm);
    throw failure("not every rank joined the load within ", timeout_seconds,
                  " s; every rank of the communicator must call it, and slow starts need a longer "
                  "--timeout");
  }
  check_mpi(MPI_Comm_set_errhandler(*comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return *comm;
}

int size_of(const MPI_Status& status) {
  int bytes = 0;
  check_mpi(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
  return bytes;
}

int count_of(const Message& message) {
  if (message.bytes < 0 || message.bytes >= kGiB) {
    throw failure("a message of ", message.bytes, " bytes is too large for MPI; this is a bug");
  }
  return static_cast<int>(message.bytes);
}

}  // namespace

void check_mpi(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  const bool known = MPI_Error_string(code, text.data(), &length) == MPI_SUCCESS;
  throw failure(call, " failed: ", known ? text.data() : "unknown error",
                "; check that every rank is alive and can reach the others");
}

bool mpi_peer_was_lost() { return peer_was_lost; }

Channel::Channel(MPI_Comm parent, double timeout_seconds)
    : comm_(duplicate(parent, timeout_seconds)) {}

Channel::~Channel() { close({this}); }

void Channel::require_open() const {
  if (state_ != State::open) throw failure("the MPI connection was used after it was closed");
}

void Channel::track(MPI_Request request, Operation operation) {
  ++operation.batch->unfinished;
  requests_.push_back(request);
  operations_.push_back(std::move(operation));
}

void Channel::send(const Message& message, int tag, const std::shared_ptr<Batch>& batch) {
  require_open();
  MPI_Request request = MPI_REQUEST_NULL;
  // A synchronous send ends only once it is matched, which is what closing relies on.
  check_mpi(
      MPI_Issend(message.data, count_of(message), MPI_BYTE, message.peer, tag, comm_, &request),
      "MPI_Issend");
  track(request, {true, message.peer, message.bytes, batch});
}

void Channel::receive(const Message& message, int tag, const std::shared_ptr<Batch>& batch) {
  require_open();
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(
      MPI_Irecv(message.data, count_of(message), MPI_BYTE, message.peer, tag, comm_, &request),
      "MPI_Irecv");
  track(request, {false, message.peer, message.bytes, batch});
}

std::optional<Arrival> Channel::accept() {
  if (is_settled()) require_open();
  int found = 0;
  MPI_Message message = MPI_MESSAGE_NULL;
  MPI_Status status;
  // A probe that misses drives the network, so a second one sees what had already come.
  for (int attempt = 0; attempt < 2 && found == 0; ++attempt) {
    check_mpi(MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &found, &message, &status),
              "MPI_Improbe");
  }
  if (found == 0) return std::nullopt;

  const int bytes = size_of(status);
  auto batch = std::make_shared<Batch>(Batch{0, std::string(bytes, '\0')});
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Imrecv(batch->bytes.data(), bytes, MPI_BYTE, &message, &request), "MPI_Imrecv");
  track(request, {false, status.MPI_SOURCE, bytes, batch});
  return Arrival{status.MPI_SOURCE, status.MPI_TAG, std::move(batch)};
}

void Channel::progress() {
  if (is_settled()) require_open();
  if (requests_.empty()) return;
  completed_.resize(requests_.size());
  statuses_.resize(requests_.size());
  int count = 0;
  const int code = MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                                completed_.data(), statuses_.data());
  if (code != MPI_ERR_IN_STATUS) check_mpi(code, "MPI_Testsome");
  if (count <= 0) return;

  // The lists are put right first, so that the channel can still be closed after an error.
  std::vector<Operation> ended;
  for (int i = 0; i < count; ++i) {
    ended.push_back(std::exchange(operations_[completed_[i]], {}));
    requests_[completed_[i]] = MPI_REQUEST_NULL;
    if (code == MPI_SUCCESS) statuses_[i].MPI_ERROR = MPI_SUCCESS;
  }
  std::erase(requests_, MPI_REQUEST_NULL);
  std::erase_if(operations_, [](const Operation& operation) { return !operation.batch; });
  if (state_ != State::open) return;
  for (int i = 0; i < count; ++i) complete(ended[i], statuses_[i]);
}

void Channel::complete(const Operation& operation, const MPI_Status& status) const {
  if (status.MPI_ERROR != MPI_SUCCESS) {
    check_mpi(status.MPI_ERROR,
              cat(operation.is_send ? "sending to" : "receiving from", " rank ", operation.peer));
  }
  if (!operation.is_send && size_of(status) != operation.bytes) {
    throw failure("rank ", operation.peer, " sent ", size_of(status), " bytes where ",
                  operation.bytes, " were expected; run the same tpload build on every rank");
  }
  --operation.batch->unfinished;
}

// A rank enters the barrier once all it sent has been matched. So when the barrier ends, nothing
// is left on its way to anyone.
void Channel::advance_closing() {
  if (state_ == State::open) {
    state_ = State::draining;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (!operations_[i].is_send) check_mpi(MPI_Cancel(&requests_[i]), "MPI_Cancel");
    }
  }
  progress();
  const auto sends = std::ranges::count(operations_, true, &Operation::is_send);
  // One unwanted message at a time bounds the memory that they take.
  if (sends == std::ssize(operations_) && accept()) return;
  if (state_ == State::draining && sends == 0) {
    check_mpi(MPI_Ibarrier(comm_, &barrier_), "MPI_Ibarrier");
    state_ = State::agreeing;
  }
  if (state_ == State::agreeing && test(barrier_) && operations_.empty()) {
    check_mpi(MPI_Comm_free(&comm_), "MPI_Comm_free");
    state_ = State::closed;
  }
}

void Channel::give_up() {
  state_ = State::lost;
  peer_was_lost = true;
  for (Operation& operation : operations_) leak(std::move(operation.batch));
}

bool Channel::close(std::initializer_list<Channel*> channels) noexcept {
  const auto advance_all = [&] {
    for (Channel* channel : channels) {
      try {
        if (!channel->is_settled()) channel->advance_closing();
      } catch (const std::exception&) {
        channel->give_up();
      }
    }
    return std::ranges::all_of(channels, &Channel::is_settled);
  };
  int finalized = 0;
  if (MPI_Finalized(&finalized) == MPI_SUCCESS && finalized == 0) {
    poll_until(kGiveUpSeconds, advance_all);
  }
  for (Channel* channel : channels) {
    if (!channel->is_settled()) channel->give_up();
  }
  return std::ranges::count(channels, State::lost, &Channel::state_) == 0;
}

}  // namespace tpload
