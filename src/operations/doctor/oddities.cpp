#include <algorithm>

#include "core/lists.h"
#include "core/text.h"
#include "operations/doctor/checkup.h"

namespace tpload {
namespace {

/// The shares of the median below which a rank stands out.
constexpr double kLittleMemory = 0.9;
constexpr double kSlow = 0.5;

/// A read that is both smaller and quicker than this measures little but noise.
constexpr Speed kTellingRead{64 * kMiB, 0.5};

template <class Condition>
std::vector<int> ranks_where(const Checkup& checkup, const Condition& holds) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(checkup.ranks); ++rank) {
    if (holds(checkup.ranks[rank])) ranks.push_back(rank);
  }
  return ranks;
}

/// Those that have a value, and not the commonest. In a tie, the earlier rank's is the usual one.
std::vector<int> unlike_most(const Checkup& checkup, std::string RankCheckup::*member) {
  std::map<std::string, int> counts;
  std::string usual;
  for (const RankCheckup& rank : checkup.ranks) {
    const std::string& value = rank.*member;
    if (!value.empty() && ++counts[value] > counts[usual]) usual = value;
  }
  return ranks_where(checkup, [&](const RankCheckup& rank) {
    return !(rank.*member).empty() && rank.*member != usual;
  });
}

/// Those whose figure is below a share of the median. A figure of 0 is none.
template <class Figure>
std::vector<int> far_below_median(const Checkup& checkup, double share, const Figure& figure) {
  std::vector<double> figures;
  for (const RankCheckup& rank : checkup.ranks) {
    if (figure(rank) > 0) figures.push_back(figure(rank));
  }
  std::ranges::sort(figures);
  return ranks_where(checkup, [&](const RankCheckup& rank) {
    return figure(rank) > 0 && figure(rank) < share * figures[figures.size() / 2];
  });
}

/// Marks the ranks, if there are any, and adds a line about them.
void note_odd(const Job& job, Checkup& checkup, const std::vector<int>& ranks, Trait trait,
              std::string_view text, std::vector<std::string> Checkup::*list = &Checkup::warnings) {
  if (ranks.empty()) return;
  checkup.mark(ranks, trait);
  (checkup.*list).push_back(cat(job.describe(ranks), ": ", text));
}

}  // namespace

void compare_equipment(const Job& job, Checkup& checkup) {
  const std::vector<Equipment> equipment = transformed(checkup.ranks, &RankCheckup::equipment);
  for (const auto& [ranks, message] : gpu_conflicts(job, equipment)) {
    checkup.mark(ranks, Trait::gpu);
    checkup.errors.push_back(message);
  }
  if (const std::string hint = binding_hint(job, equipment); !hint.empty()) {
    const auto is_bound = [](const RankCheckup& rank) { return rank.equipment.on_one_core; };
    checkup.mark(ranks_where(checkup, is_bound), Trait::cpus);
    checkup.warnings.push_back(hint);
  }
  note_odd(job, checkup, unlike_most(checkup, &RankCheckup::gpu_model), Trait::gpu,
           "another model of GPU than the others have");
  note_odd(job, checkup, unlike_most(checkup, &RankCheckup::cuda), Trait::cuda,
           "another CUDA than the others have; load the same modules on every host");
  note_odd(
      job, checkup, unlike_most(checkup, &RankCheckup::nccl), Trait::nccl,
      "another NCCL than the others have, which NCCL refuses; use the same torch on every host",
      &Checkup::errors);
  note_odd(job, checkup, unlike_most(checkup, &RankCheckup::mpi), Trait::mpi,
           "another MPI than the others have; load the same modules on every host");
  for (const bool on_gpu : {true, false}) {
    const auto room = [&](const RankCheckup& rank) {
      return (rank.equipment.gpu >= 0) == on_gpu ? static_cast<double>(rank.free_bytes) + 1 : 0;
    };
    note_odd(job, checkup, far_below_median(checkup, kLittleMemory, room), Trait::free_memory,
             "less free memory than the others have; look for a process that was left running");
  }
}

void compare_storage(const Job& job, Checkup& checkup) {
  const auto lacks = [&](const RankCheckup& rank) { return rank.files_seen < checkup.files; };
  note_odd(job, checkup, ranks_where(checkup, lacks), Trait::files,
           "some of the checkpoint's files are not there; a load gets them through other ranks, "
           "unless it is given --exchange never");
  std::vector<int> slow =
      far_below_median(checkup, kSlow, [](const RankCheckup& rank) { return rank.read.rate(); });
  std::erase_if(slow, [&](int rank) {
    const Speed& read = checkup.ranks[rank].read;
    return read.bytes < kTellingRead.bytes && read.seconds < kTellingRead.seconds;
  });
  note_odd(job, checkup, slow, Trait::read,
           "reads are under half as fast as the others'; check the disk or the mount");
}

void compare_network(const Job& job, Checkup& checkup) {
  const auto rate = [](const RankCheckup& rank) { return rank.exchange.rate(); };
  note_odd(job, checkup, far_below_median(checkup, kSlow, rate), Trait::exchange,
           "the exchange is under half as fast as the others'; check the link");
}

}  // namespace tpload
