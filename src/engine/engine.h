#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "core/timeline.h"
#include "core/worker_pool.h"
#include "engine/gathering.h"
#include "engine/landing.h"
#include "transport/transport.h"

namespace tpload {

/// Runs one rank's plan. Rounds move through a few lanes of staging, so that reading, uploading,
/// exchange and placing overlap. The host and a GPU differ only in `device` and `transport`.
class Engine {
 public:
  /// All of these outlive the engine.
  struct Parts {
    SourceFiles& files;
    WorkerPool& pool;
    std::span<const Bounce> bounces;  ///< One for each of the pool's threads.
    int64_t factor_bytes;             ///< What they may hold of products' factors, together.
    Device& device;
    Transport* transport;  ///< May be null if the plan has no messages.
    Timeline& timeline;
    Observer* observer;  ///< May be null.

    /// If set, all the files lie in the device's own memory, and the plan has no direct reads.
    const MemoryFile* resident = nullptr;
  };

  struct Status {
    int64_t bytes_read = 0;
    bool advanced = false;      ///< Whether any round has moved on since the last status.
    std::string_view own_work;  ///< What this rank is busy with; empty if it only awaits others.
  };

  /// Allocates the staging. `plan` and `targets` outlive the engine.
  Engine(const Plan& plan, std::span<const Target> targets, const Parts& parts);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Starts the first rounds' reads. On a GPU, the targets need no memory until `run`.
  void start();

  /// Calls `watch` every few milliseconds, which may throw to stop it. After any exception, work
  /// may still be queued on the device and the transport: settle them before freeing memory.
  void run(const std::function<void(const Status&)>& watch);

 private:
  enum class Step : std::uint8_t { reading, uploading, ready, exchanging, placing, done };

  struct Lane {
    int track = 0;
    std::byte* pinned = nullptr;  ///< Only for a GPU.
    std::byte* outbox = nullptr;
    std::byte* inbox = nullptr;  ///< A GPU's reads land here too, and leave before the exchange.
    std::unique_ptr<Copier> copier;
    const Round* round = nullptr;
    bool is_local = false;
    std::optional<Landing> landing;
    std::map<int64_t, std::byte*> lent;  ///< As in a Gathering.
    Step step = Step::done;
    double since = 0;
    PendingPtr pending;
  };

  void allocate_staging();
  bool can_take_round() const;
  bool next_round_may_start() const;
  bool advance_lanes();
  bool advance(Lane& lane, bool may_exchange);
  void enter(Lane& lane, Step step, PendingPtr pending);
  void take_round(Lane& lane);
  PendingPtr start_reads(std::span<const Read> reads, std::byte* outbox,
                         WorkerPool::Priority priority);
  PendingPtr start_reading(Lane& lane);
  PendingPtr start_gathering(Lane& lane);
  PendingPtr start_landing(Lane& lane);
  PendingPtr start_upload(const Lane& lane);
  PendingPtr start_packing(const Lane& lane);
  PendingPtr start_exchange(const Lane& lane);
  PendingPtr start_placing(const Lane& lane);
  bool lands_directly(const Receipt& receipt) const;
  Copy copy_into(int slot, const Dims& at, const Memory& from) const;
  bool any_lane_at(Step step) const;
  std::string_view own_work(bool reading, bool copying) const;

  const Plan& plan_;
  std::span<const Target> targets_;
  Parts parts_;
  FactorCache factors_;
  std::vector<Reader> readers_;  ///< One for each worker.
  Buffer host_staging_;
  Buffer device_staging_;
  std::deque<Lane> lanes_;  ///< Those in use come first, in the order of their rounds.
  std::size_t next_local_round_ = 0;
  std::size_t next_round_ = 0;
  std::atomic<int64_t> bytes_read_ = 0;
};

}  // namespace tpload
