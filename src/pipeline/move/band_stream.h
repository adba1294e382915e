#pragma once

#include <atomic>

#include "pipeline/move/mover.h"

namespace tpload {

/// Threads for work on bands of tensors, beside those that read.
inline constexpr int kBandWorkers = 4;

/// Waits for a batch of `pool`, and keeps in touch with the job. If either fails, it throws once no
/// task is running any more.
void await_tasks(Job& job, WorkerPool& pool, const PendingPtr& tasks,
                 const std::atomic<int64_t>& bytes_done, std::string_view own_work);

/// Streams boxes of tensors through a rank's staging, however large they are. While some bands are
/// read, threads work on the ones before. Declare it after all that its work refers to.
class BandStream {
 public:
  struct Input {
    Mover* mover = nullptr;
    const LogicalTensor* tensor = nullptr;
    DType dtype = DType::uint8;  ///< What it is cast to.
  };

  /// Gets the same band of each input, dense and in the whole tensor's coordinates. A band is one
  /// run of its box in row-major order. Several threads call it at a time.
  using Work = std::function<void(std::span<const Memory> bands)>;

  /// Whether this rank takes all that it adds, or the ranks add the same and take turns.
  enum class Turns : std::uint8_t { alone, dealt };

  /// It uses half of the mover's staging, and leaves a quarter each to the readers and to the work.
  BandStream(Mover& mover, Turns turns, std::string own_work);

  void add(const std::vector<Input>& inputs, const Box& box, const Work& work);

  /// The bands are of one rank's own tensor instead: in its coordinates, and with its padding.
  void add_slice(const Input& input, const Slicing& slicing, int tp_index, const Work& work);

  /// Returns once all the work is done.
  void finish();

 private:
  struct Task {
    std::vector<Memory> bands;
    Work work;
  };

  struct Batch {
    Buffer buffer;
    int64_t used = 0;
    std::map<Mover*, std::vector<Mover::Wanted>> reads;
    std::vector<Task> tasks;
  };

  /// Cuts a box into bands, and visits those that are this rank's.
  void for_each_own_band(const Box& box, int64_t element_bytes,
                         const std::function<void(const Box&)>& visit);

  /// Finds room in the batch for a band of each input. The caller says what to read into it.
  std::span<const Memory> add_task(std::span<const Input> inputs, const Box& band,
                                   const Work& work);
  void flush();

  Job& job_;
  Turns turns_;
  std::string own_work_;
  int64_t batch_bytes_;
  int64_t band_bytes_;
  int64_t bands_seen_ = 0;
  std::atomic<int64_t> bytes_read_ = 0;
  Batch filling_;
  Batch working_;
  PendingPtr pending_;
  WorkerPool pool_{kBandWorkers};  ///< Last, so that its threads end before the batches do.
};

}  // namespace tpload
