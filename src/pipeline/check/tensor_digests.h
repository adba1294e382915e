#pragma once

#include <atomic>

#include "checkpoint/canonical.h"
#include "job/gather.h"
#include "pipeline/check/digest.h"

namespace tpload {

struct DigestSum {
  Digest digest = 0;
  int64_t elements = 0;

  /// How often something of this size went into the sum: a tie may be read for two devices.
  Digest times(int64_t size) const { return size > 0 ? std::max<int64_t>(elements / size, 1) : 1; }

  void operator+=(const DigestSum& more) {
    digest += more.digest;
    elements += more.elements;
  }
  auto fields() { return std::tie(digest, elements); }
};

/// Sums that any thread may add to.
class DigestSums {
 public:
  explicit DigestSums(std::size_t count) : digests_(count), elements_(count) {}

  void add(std::size_t index, Digest digest, const Box& box) {
    digests_[index] += digest;
    elements_[index] += box.elements();
  }

  std::vector<DigestSum> of_this_rank() const {
    std::vector<DigestSum> sums(digests_.size());
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = {digests_[i], elements_[i]};
    return sums;
  }

  /// Collective.
  std::vector<DigestSum> of_job(Job& job) const { return sum_over_ranks(job, of_this_rank()); }

 private:
  std::vector<std::atomic<Digest>> digests_;
  std::vector<std::atomic<int64_t>> elements_;
};

/// A tensor whose digest is not the recorded one.
struct DigestMismatch {
  std::string name;          ///< As recorded.
  std::size_t tensor = 0;    ///< The checkpoint's tensor that holds it.
  std::vector<int> files;    ///< Those of its files that are damaged; if none is, all of them.
  bool is_in_files = false;  ///< Whether any is.
};

/// How a checkpoint's weights compare with the digests that it records.
struct DigestCheck {
  int64_t checked = 0;
  std::vector<DigestMismatch> mismatches;
  std::string warning;  ///< About recorded digests that belong to no tensor.
};

/// Adds up the digests of a checkpoint's Hugging Face tensors, from boxes in any layout. The job as
/// a whole must add each element once, or for `check`, all of a tensor equally often.
class TensorDigests {
 public:
  /// `checkpoint` outlives it.
  explicit TensorDigests(const Checkpoint& checkpoint);

  /// `memory` is in the coordinates of the checkpoint's tensor. Any thread may call this.
  void add(std::size_t tensor, const Memory& memory);

  /// Collective: the job's sums, as text, with their tensors' names.
  std::vector<std::pair<std::string, std::string>> combine(Job& job) const;

  /// Collective. To find the file behind a mismatch, it reads the tensor's files again. If
  /// `was_added` is given, it passes over the checkpoint's other tensors.
  DigestCheck check(Job& job, const std::function<bool(std::size_t tensor)>& was_added = {}) const;

 private:
  const Checkpoint& checkpoint_;
  CanonicalMap map_;
  DigestSums sums_;
};

/// Collective. The paths of those files of a saved folder whose bytes do not have the recorded
/// digest. It reads all, or those in `among` that are still there.
std::vector<std::string> damaged_files(Job& job, const std::string& folder,
                                       const std::optional<std::vector<std::string>>& among);

/// Collective. For a checkpoint whose tensors have no digests, as under an overlay: refuses it if
/// any of its files is a saved folder's, and damaged.
void require_whole_files(Job& job, const Checkpoint& checkpoint);

/// "a, b and 2 more", for indexes into the checkpoint's files.
std::string file_list(const Checkpoint& checkpoint, const std::vector<int>& files);

/// The files, in order, that hold any of a box of a tensor.
std::vector<int> files_holding(const LogicalTensor& tensor, const Box& box);

/// Names the tensor and its files.
std::string describe(const Checkpoint& checkpoint, const DigestMismatch& mismatch);

/// What to say after the first of `count` mismatches.
std::string damage_advice(std::size_t count);

}  // namespace tpload
