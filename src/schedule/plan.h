#pragma once

#include "core/short_list.h"
#include "schedule/request.h"

namespace tpload {

/// Where one part of a read goes: into the rank's own tensor, its outbox, or both.
struct Delivery {
  Box box;                               ///< In the whole tensor's coordinates.
  std::optional<Dims> at;                ///< Its place in the rank's tensor, if the rank holds it.
  std::optional<int64_t> outbox_offset;  ///< It lies there row-major, in its stored dtype.
};

struct Read {
  int slot = 0;
  const Piece* piece = nullptr;  ///< Borrowed from the request.
  View view;                     ///< A part of it.
  ShortList<Delivery> deliveries;

  /// On a GPU: where all of it is uploaded, row-major, before its parts are delivered.
  int64_t landing = 0;
};

/// One message, from the outbox or into the inbox.
struct Transfer {
  int peer = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// A part of a tensor that another rank has read.
struct Receipt {
  int slot = 0;
  View view;  ///< In the inbox; its box is in the coordinates of the rank's tensor.

  /// The receive that brings it and nothing else. Small parts share one, and have none.
  std::optional<std::size_t> sole_of;
};

/// Reads or relayed parts that fill an outbox, and one exchange. Two ranks list their messages to
/// each other in the same order, in rounds of the same number.
struct Round {
  int64_t number = 0;
  std::vector<Read> reads;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  std::vector<Receipt> receipts;
  int64_t landing_bytes = 0;
  int64_t outbox_bytes = 0;
  int64_t inbox_bytes = 0;

  /// Parts of the rank's own tensors to send on. Their `view` is in the outbox, and their `sole_of`
  /// is a send. They are borrowed from the plan.
  std::span<const Receipt> relayed;

  /// Those are in place after so many of the plan's first rounds of each kind.
  std::size_t rounds_awaited = 0;
  std::size_t local_rounds_awaited = 0;
};

struct Padding {
  int slot = 0;
  Box box;  ///< In the coordinates of the rank's tensor.
};

/// One rank's part of a load. It writes each element of each of the rank's tensors exactly once.
struct Plan {
  Plan() = default;
  Plan(Plan&&) = default;
  Plan& operator=(Plan&&) = default;

  std::vector<Read> direct_reads;   ///< These need no staging, and may run at any time.
  std::vector<Round> local_rounds;  ///< The same for a GPU or a relay: they have only reads.
  std::vector<Round> rounds;        ///< In order of number.
  std::vector<Padding> padding;

  /// What the rank relays of its own team's reads. All else that it relays is a round's receipts.
  std::vector<std::vector<Receipt>> own_parcels;

  int64_t bytes_read = 0;
  int64_t bytes_sent = 0;

  /// Whether any rank of the job sends anything.
  bool job_exchanges = false;
};

/// No I/O and no communication. Its cost grows with the model, and at most in proportion to the
/// size of a team.
Plan make_plan(const PlanRequest& request, int rank);

/// What all ranks read together.
int64_t job_bytes_to_read(const PlanRequest& request);

}  // namespace tpload
