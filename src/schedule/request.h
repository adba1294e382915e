#pragma once

#include <span>
#include <vector>

#include "formats/catalog.h"
#include "placement/mesh.h"
#include "placement/slicing.h"

namespace tpload {

/// One tensor to bring in: where its boxes lie, and who wants which. It borrows its lists.
struct Demand {
  std::span<const Piece> pieces;
  const Slicing* slicing = nullptr;
  std::span<const int> stages;
  DType dtype = DType::uint8;  ///< As the ranks hold it, and as replicas relay it.

  bool in_stage_of(const Mesh& mesh, int rank) const {
    return std::ranges::binary_search(stages, mesh.stage_of(rank));
  }

  /// Null if that rank does not hold the share.
  const Share::Holder* holder(const Mesh& mesh, const Share& share, int rank) const {
    return in_stage_of(mesh, rank) ? share.holder(mesh.tp_index_of(rank)) : nullptr;
  }

  /// Visits the seats that hold a share.
  template <class Visit>
  void for_each_seat(const Mesh& mesh, const Share& share, const Visit& visit) const {
    for (const int stage : stages) {
      for (const Share::Holder& holder : share.holders) visit(mesh.seat(stage, holder.tp_index));
    }
  }
};

/// Unwanted bytes that are worth reading through, to save a request.
constexpr int64_t cheap_gap(bool cached) { return cached ? 4 * kKiB : kMiB; }

struct FileTraits {
  /// From a disk, a rank reads its own part where that lies in runs of at least this many bytes.
  /// Otherwise one rank reads a band of whole rows, and sends the others their parts.
  int64_t shortest_run = kMiB;

  /// The ranks that can see the file, in order; empty if all can.
  std::vector<int> readers;

  /// Whether every rank has it in its page cache, where a request costs only a system call.
  bool cached = false;

  /// Whether it comes from a server, where a request takes long and every byte counts.
  bool remote = false;

  /// Whether it is its readers' own tensors. They are copied in rounds, as on a GPU.
  bool in_memory = false;

  bool is_worth_reading_alone(const View& part) const;
};

/// How one rank's staging is spent.
struct StagingBudget {
  /// Rounds in flight: one each may be reading, uploading, exchanging and placing.
  static constexpr int kLanes = 4;
  static constexpr int64_t kLeast = kMiB;

  /// Of one rank to a server. With more staging than they fill, they grow instead.
  static constexpr int kMostRequests = 64;

  int64_t chunk = 0;   ///< The most that one read covers.
  int64_t box = 0;     ///< A round's outbox, and its inbox.
  int64_t bounce = 0;  ///< The buffers of all reader threads together.

  /// Up to this size, a message of its own costs a part more than a second copy does.
  int64_t largest_packed = 128 * kKiB;

  /// `replicas` are those of one team.
  static StagingBudget divide(int64_t staging, int replicas, bool on_host,
                              std::span<const FileTraits> files = {});
};

/// All that a plan depends on. Equal requests give plans that fit together.
struct PlanRequest {
  Mesh mesh;
  std::vector<Demand> demands;  ///< A demand's index is its slot in the plan.
  std::vector<FileTraits> files;
  StagingBudget budget;

  /// False if each rank reads all that it holds.
  bool exchange = true;

  /// True for a GPU, where even a rank's own weights pass through its staging; and for a transfer.
  bool stage_everything = false;

  /// A team is the ranks that send each other what they read. Without a relay, it is the whole job.
  /// With one, each replica is a team that reads a part of the model, and passes that to the
  /// others.
  bool relays = false;

  Mesh team() const { return {mesh.tp, mesh.pp, relays ? 1 : mesh.dp}; }
  int teams() const { return relays ? mesh.dp : 1; }
  int team_of(int rank) const { return rank / team().size(); }
};

/// Whether a job has so many replicas that they should relay, and all of them can read.
bool should_relay(const Mesh& mesh, std::span<const FileTraits> files);

}  // namespace tpload
