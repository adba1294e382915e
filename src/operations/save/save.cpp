#include "operations/save/save.h"

#include <numeric>

#include "core/errors.h"
#include "operations/save/saved_index.h"
#include "operations/save/weight_file.h"
#include "pipeline/agreement.h"

namespace tpload {
namespace {

/// Damage must not come out with fresh digests. New values are the caller's own, or a cast's, only
/// if the source's files are whole.
void require_whole_source(Job& job, const Checkpoint& checkpoint, const TensorDigests& digests) {
  std::vector<DigestMismatch> damage = digests.check(job).mismatches;
  std::erase_if(damage, [](const DigestMismatch& mismatch) { return !mismatch.is_in_files; });
  if (!damage.empty())
    throw failure(describe(checkpoint, damage.front()), damage_advice(damage.size()));
}

}  // namespace

void require_saveable(const Checkpoint& checkpoint, const Placement& placement,
                      const OutputFolder& folder) {
  if (placement.offloads()) {
    throw refusal("modules that are mapped to disk cannot be saved; give them room in memory, or ",
                  "use `tpload reshard`, which needs none");
  }
  folder.require_apart_from(checkpoint);
}

std::vector<std::string> save_ranks(Job& job, const Checkpoint& checkpoint,
                                    const Placement& placement, std::span<const HeldTensor> held,
                                    bool source_checked, int64_t staging, OutputFolder& folder) {
  require_saveable(checkpoint, placement, folder);
  require_same_origin(job, checkpoint, placement);
  if (checkpoint.recorded_digests.empty()) require_whole_files(job, checkpoint);
  const std::vector<int64_t> bytes = placement.bytes_by_seat();
  job.enter("save", std::reduce(bytes.begin(), bytes.end()) * placement.mesh.dp);
  folder.begin(checkpoint);

  std::deque<WeightFile> files;
  std::map<std::size_t, std::pair<WeightFile*, std::size_t>> entries;  // By tensor.
  for (const PlannedFile& planned : plan_saved_files(placement, job.rank())) {
    files.emplace_back(folder.add_file(planned.name), planned, checkpoint, placement);
    for (std::size_t i = 0; i < planned.tensors.size(); ++i)
      entries[planned.tensors[i]] = {&files.back(), i};
  }
  if (entries.size() != held.size()) {
    throw refusal("this rank does not hold the tensors of its place in the mesh; save on the ",
                  "ranks that loaded them");
  }

  TensorDigests digests(checkpoint);
  const auto write_band = [&](std::size_t position, const Memory& band) {
    const std::size_t tensor = held[position].index;
    const auto& [file, entry] = entries.at(tensor);
    file->write(entry, band);
    for_each_share_in(*placement.tensors[tensor].slicing, placement.mesh.tp_index_of(job.rank()),
                      band, [&](const Share& share, const Memory& part) {
                        if (first_holder(placement, tensor, share) == job.rank())
                          digests.add(tensor, part);
                      });
  };
  WorkerPool pool(kBandWorkers);
  for_each_held_band(job, pool, held, staging, "writing", write_band);
  std::vector<Manifest::RankFile> records;
  finish_files(job, pool, files, placement.bytes_placed(job.rank()), records);
  // The ranks may pass the results of different loads, and must still take the same branch.
  const bool all_checked = sum_over_ranks(job, std::vector{source_checked ? 0 : 1}).front() == 0;
  if (!checkpoint.recorded_digests.empty() && !all_checked)
    require_whole_source(job, checkpoint, digests);
  auto warnings = write_saved_index(job, checkpoint, placement, records, digests, folder);
  folder.finish();
  return warnings;
}

}  // namespace tpload
