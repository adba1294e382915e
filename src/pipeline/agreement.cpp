#include "pipeline/agreement.h"

#include <unordered_set>
#include <utility>

#include "core/errors.h"
#include "core/wire.h"
#include "pipeline/option_table.h"

namespace tpload {
namespace {

/// The first rank whose bytes are not rank 0's, with both; empty if all agree.
struct Disagreement {
  int rank = 0;
  std::string ours;
  std::string theirs;

  auto fields() { return std::tie(rank, ours, theirs); }
};

Disagreement compare_with_rank_zero(Job& job, std::string mine) {
  return from_wire<Disagreement>(
      job.reduce(std::move(mine), [](const std::vector<std::string>& all) {
        const auto odd =
            std::ranges::find_if(all, [&](const std::string& bytes) { return bytes != all[0]; });
        return to_wire(odd == all.end()
                           ? Disagreement()
                           : Disagreement{static_cast<int>(odd - all.begin()), all[0], *odd});
      }));
}

std::uint64_t hash_inputs(const Checkpoint& checkpoint, const Placement& placement) {
  WireWriter inputs;
  std::unordered_set<const Slicing*> written;
  for (std::size_t i = 0; i < placement.tensors.size(); ++i) {
    const PlacedTensor& placed = placement.tensors[i];
    const LogicalTensor& stored = checkpoint.tensors[placed.stored];
    inputs(stored.name, stored.pieces, placed.dtype, placed.stages.size());
    for (const int stage : placed.stages) inputs(stage);
    for (const Home& home : placed.homes) inputs(home.tier, home.stage);
    // Hashed as it grows, so that it stays in the cache.
    if (i % 256 == 255) inputs(hash_bytes(std::exchange(inputs, {}).take()));
    if (!written.insert(placed.slicing.get()).second) continue;
    for (const Share& share : placed.slicing->shares) {
      inputs(share.box);
      for (const Share::Holder& holder : share.holders) inputs(holder.tp_index, holder.at);
    }
  }
  return hash_bytes(inputs.take());
}

}  // namespace

void require_same_call(Job& job, const std::string& call) {
  const Disagreement odd = compare_with_rank_zero(job, call);
  if (odd.rank == 0) return;
  throw refusal("the ranks made different calls: ", job.describe(0), " is in ", in_quotes(odd.ours),
                ", and ", job.describe(odd.rank), " is in ", in_quotes(odd.theirs),
                "; make the same calls, in the same order, on every rank");
}

void require_same_options(Job& job, const Options& options) {
  std::vector<std::string> values{"tpload " TPLOAD_VERSION};
  for (const OptionSpec& spec : option_specs()) {
    if (spec.shared != nullptr)
      values.push_back(cat("--", spec.name, ' ', in_quotes(spec.shared(options))));
  }
  const Disagreement odd = compare_with_rank_zero(job, to_wire(values));
  if (odd.rank == 0) return;
  const auto ours = from_wire<std::vector<std::string>>(odd.ours);
  const auto theirs = from_wire<std::vector<std::string>>(odd.theirs);
  const auto [our, their] = std::ranges::mismatch(ours, theirs);
  throw refusal("options differ: ", job.describe(0), " has ", our == ours.end() ? "fewer" : *our,
                ", and ", job.describe(odd.rank), " has ", their == theirs.end() ? "fewer" : *their,
                "; give every rank the same");
}

void require_same_inputs(Job& job, const Checkpoint& checkpoint, const Placement& placement) {
  if (job.size() == 1) return;
  if (const int rank =
          compare_with_rank_zero(job, to_wire(hash_inputs(checkpoint, placement))).rank) {
    throw failure(job.describe(0), " and ", job.describe(rank), " would load different tensors; ",
                  "run the same tpload build, with the same options, on every host");
  }
}

void require_same_origin(Job& job, const Checkpoint& checkpoint, const Placement& placement) {
  if (job.size() == 1) return;
  WireWriter origin;
  origin(hash_inputs(checkpoint, placement));
  for (const SourceFile& file : checkpoint.files) origin(file.path);
  if (const int rank = compare_with_rank_zero(job, to_wire(hash_bytes(origin.take()))).rank) {
    throw refusal(job.describe(0), " and ", job.describe(rank),
                  " hold weights from different loads",
                  "; pass what one load returned on every rank");
  }
}

}  // namespace tpload
