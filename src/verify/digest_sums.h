#pragma once

#include <atomic>

#include "verify/digest.h"
#include "verify/gather.h"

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

}  // namespace tpload
