#include "backends/mpi/mpi_peers.h"

#include <algorithm>
#include <deque>
#include <map>

#include "backends/mpi/channel.h"
#include "core/errors.h"

namespace tpload {
namespace {

constexpr int kLastPartTag = 0;
constexpr int kEarlierPartTag = 1;

/// The letters on their way in from one rank.
struct Inbox {
  std::deque<Arrival> parts;
  std::string assembled;

  std::optional<std::string> take_letter() {
    while (!parts.empty() && parts.front().batch->unfinished == 0) {
      const Arrival part = std::move(parts.front());
      parts.pop_front();
      if (assembled.empty()) {
        assembled = std::move(part.batch->bytes);
      } else {
        assembled += part.batch->bytes;
      }
      if (part.tag == kLastPartTag) return std::exchange(assembled, {});
    }
    return std::nullopt;
  }
};

class MpiPeers final : public Peers {
 public:
  MpiPeers(std::unique_ptr<Turn> turn, double timeout_seconds, int64_t letter_part_bytes)
      : turn_(std::move(turn)),
        letters_(turn_->communicator(), timeout_seconds),
        weights_(std::make_shared<Channel>(letters_.communicator(), timeout_seconds)),
        transport_(make_mpi_transport(weights_)),
        letter_part_bytes_(letter_part_bytes) {
    check_mpi(MPI_Comm_rank(letters_.communicator(), &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(letters_.communicator(), &size_), "MPI_Comm_size");
  }
  ~MpiPeers() override { close(); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void post(int peer, std::string bytes) override {
    const auto letter = std::make_shared<Batch>(Batch{0, std::move(bytes)});
    auto* next = reinterpret_cast<std::byte*>(letter->bytes.data());
    int64_t left = std::ssize(letter->bytes);
    for (; left > letter_part_bytes_; left -= letter_part_bytes_, next += letter_part_bytes_) {
      letters_.send({peer, next, letter_part_bytes_}, kEarlierPartTag, letter);
    }
    letters_.send({peer, next, left}, kLastPartTag, letter);
  }

  std::optional<Letter> poll() override {
    if (complete_.empty()) collect_letters();
    if (complete_.empty()) return std::nullopt;
    Letter letter = std::move(complete_.front());
    complete_.pop_front();
    return letter;
  }

  Transport& transport() override { return *transport_; }

  void require_no_overlap() const override { turn_->require_no_overlap(); }

  bool close() noexcept override {
    const bool all_answered = Channel::close({&letters_, weights_.get()});
    turn_.reset();
    return all_answered;
  }

 private:
  /// It tests every open request, so once for each letter would take the square of the ranks.
  void collect_letters() {
    while (auto part = letters_.accept()) inboxes_[part->from].parts.push_back(*part);
    letters_.progress();
    for (auto entry = inboxes_.begin(); entry != inboxes_.end();) {
      auto& [from, inbox] = *entry;
      while (auto bytes = inbox.take_letter()) complete_.push_back({from, std::move(*bytes)});
      entry =
          inbox.parts.empty() && inbox.assembled.empty() ? inboxes_.erase(entry) : std::next(entry);
    }
  }

  std::unique_ptr<Turn> turn_;
  Channel letters_;
  std::shared_ptr<Channel> weights_;
  std::unique_ptr<Transport> transport_;
  int64_t letter_part_bytes_;
  int rank_ = 0;
  int size_ = 0;
  std::map<int, Inbox> inboxes_;
  std::deque<Letter> complete_;
};

void require_running_mpi() {
  int initialized = 0;
  int finalized = 0;
  check_mpi(MPI_Initialized(&initialized), "MPI_Initialized");
  check_mpi(MPI_Finalized(&finalized), "MPI_Finalized");
  if (finalized != 0) throw refusal("MPI is already finalised; load before MPI_Finalize");
  if (initialized == 0)
    throw refusal("MPI is not initialised; call MPI_Init_thread before loading");
}

void require_permitted_thread() {
  int level = 0;
  int is_main = 0;
  check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  check_mpi(MPI_Is_thread_main(&is_main), "MPI_Is_thread_main");
  if (level < MPI_THREAD_SERIALIZED && is_main == 0) {
    throw refusal(
        "MPI's thread level lets only the thread that initialised it make calls; load on that "
        "thread, or ask MPI_Init_thread for MPI_THREAD_SERIALIZED or more");
  }
}

void require_one_group(MPI_Comm comm) {
  if (comm == MPI_COMM_NULL) {
    throw refusal("the communicator is MPI_COMM_NULL; only its members may take part in a load");
  }
  int is_inter = 0;
  check_mpi(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) {
    throw refusal("the communicator is an intercommunicator; join it with MPI_Intercomm_merge");
  }
}

}  // namespace

std::unique_ptr<Peers> connect_mpi(MPI_Comm comm, double timeout_seconds,
                                   int64_t letter_part_bytes) {
  return connect_mpi(std::make_unique<Turn>(comm, timeout_seconds), timeout_seconds,
                     letter_part_bytes);
}

std::unique_ptr<Peers> connect_mpi(std::unique_ptr<Turn> turn, double timeout_seconds,
                                   int64_t letter_part_bytes) {
  require_running_mpi();
  require_permitted_thread();
  require_one_group(turn->communicator());
  return std::make_unique<MpiPeers>(std::move(turn), timeout_seconds, letter_part_bytes);
}

}  // namespace tpload
