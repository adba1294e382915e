#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "memory.h"
#include "sockets.h"

namespace tpload::stand_in {

/// What one NCCL group moves between this rank and one peer. Before any byte moves, the two compare
/// their lists: each must mirror the other. With empty lists, it is a farewell.
class Meeting {
 public:
  enum class Progress { waiting, done, peer_gone };

  std::vector<Region> sends;
  std::vector<Region> receives;

  /// The meeting must stay at one address from the first call on.
  Progress advance(const SocketMesh& mesh, int peer);

 private:
  struct Summary {
    int64_t count = 0;
    int64_t bytes = 0;
    std::uint64_t order = 0;  ///< A hash of the sizes in turn.
    bool operator==(const Summary&) const = default;
  };
  struct Agenda {
    Summary sends;
    Summary receives;
  };
  enum class Stage { fresh, comparing, moving };

  static Summary summarise(const std::vector<Region>& messages);
  static void require_match(const Summary& sent, const Summary& expected, int peer);
  Progress flush(const SocketMesh& mesh, int peer);

  Stage stage_ = Stage::fresh;
  Agenda ours_;
  Agenda theirs_;
  std::deque<std::span<std::byte>> outgoing_;
  std::deque<std::span<std::byte>> incoming_;
};

}  // namespace tpload::stand_in
