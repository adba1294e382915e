#pragma once

#include <mpi.h>

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/transport.h"

namespace tpload {

/// Throws unless `code` is MPI_SUCCESS.
void check_mpi(int code, std::string_view call);

/// True once a wait for another rank has been given up. MPI_Finalize would then hang.
bool mpi_peer_was_lost();

/// Messages that are awaited together. MPI's use of `bytes` keeps the batch alive.
struct Batch {
  int unfinished = 0;
  std::string bytes;
};

struct Arrival {
  int from = 0;
  int tag = 0;
  std::shared_ptr<Batch> batch;
};

/// A private communicator, and every message under way on it.
class Channel {
 public:
  /// Collective over `parent`.
  Channel(MPI_Comm parent, double timeout_seconds);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  MPI_Comm communicator() const { return comm_; }

  void send(const Message& message, int tag, const std::shared_ptr<Batch>& batch);
  void receive(const Message& message, int tag, const std::shared_ptr<Batch>& batch);

  /// Starts to receive a message that nobody has asked for, if one has come.
  std::optional<Arrival> accept();

  /// Drives all messages, without blocking.
  void progress();

  /// Collective: drops what is under way and frees the communicators, within about two seconds.
  /// False if a rank did not answer; MPI then keeps whatever it was using. It may be repeated.
  static bool close(std::initializer_list<Channel*> channels) noexcept;

 private:
  enum class State { open, draining, agreeing, closed, lost };

  struct Operation {
    bool is_send = false;
    int peer = 0;
    int64_t bytes = 0;
    std::shared_ptr<Batch> batch;
  };

  void require_open() const;
  void track(MPI_Request request, Operation operation);
  void complete(const Operation& operation, const MPI_Status& status) const;
  bool is_settled() const { return state_ == State::closed || state_ == State::lost; }
  void advance_closing();
  void give_up();

  MPI_Comm comm_ = MPI_COMM_NULL;
  State state_ = State::open;
  MPI_Request barrier_ = MPI_REQUEST_NULL;
  std::vector<MPI_Request> requests_;
  std::vector<Operation> operations_;  ///< One for each request.
  std::vector<int> completed_;
  std::vector<MPI_Status> statuses_;
};

/// Moves weights in host memory. It stays usable after `finish`, but not after `abandon`.
std::unique_ptr<Transport> make_mpi_transport(std::shared_ptr<Channel> channel);

}  // namespace tpload
