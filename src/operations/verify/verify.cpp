#include "operations/verify/verify.h"

#include "core/lists.h"
#include "core/text.h"
#include "formats/saved/saved.h"
#include "operations/verify/comparison.h"
#include "operations/verify/value_scan.h"
#include "pipeline/check/tensor_digests.h"
#include "pipeline/opened.h"
#include "pipeline/settings.h"

namespace tpload {
namespace {

/// Warns once for each tensor, of the spare copy that is furthest from what is loaded.
void report_drift(Mover& mover, const std::vector<SourceFile>& files,
                  const std::vector<LogicalTensor>& tensors, Verdict& verdict) {
  std::vector<std::pair<const LogicalTensor*, LogicalTensor>> spares;
  for (const LogicalTensor& tensor : tensors) {
    for (const Piece& piece : tensor.spare_copies)
      spares.emplace_back(&tensor, LogicalTensor{tensor.name, tensor.dtype, tensor.shape, {piece}});
  }
  const auto with_loaded = [&](const auto& each) {
    const auto& [loaded, spare] = each;
    return ComparedPair{{{&mover, loaded, spare.dtype}, {&mover, &spare, spare.dtype}},
                        spare.pieces[0].view.box};
  };
  const std::vector<Difference> differences =
      compare_pairs(mover, transformed(spares, with_loaded));
  std::map<const LogicalTensor*, std::size_t> furthest;
  for (std::size_t i = 0; i < spares.size(); ++i) {
    if (differences[i].elements == 0) continue;
    std::size_t& kept = furthest.emplace(spares[i].first, i).first->second;
    if (differences[i].largest > differences[kept].largest) kept = i;
  }
  for (const auto& [tensor, i] : furthest) {
    const Piece& piece = spares[i].second.pieces[0];
    verdict.warnings.push_back(
        {"replica", tensor->name,
         cat(printable(files[piece.file].path), ": its copy of tensor ", in_quotes(tensor->name),
             " differs from the one that is loaded in ",
             describe(differences[i], piece.view.box.elements())),
         differences[i]});
  }
}

/// A load leaves out padding, replicas and the files of further replicas; this reads them too.
void check_saved_files(Job& job, Opened& opened, Verdict& verdict) {
  const std::string& folder = opened.checkpoint.folder;
  JobStorage storage(job, folder);
  SavedReplicas saved = read_saved_replicas(storage, folder);
  for (const std::string& path : damaged_files(job, folder, std::nullopt)) {
    verdict.errors.push_back(
        {"file", "",
         cat(printable(path),
             ": does not have its recorded digest; it is damaged, or in another's "
             "place, so copy or save it again")});
  }
  std::vector<LogicalTensor> tensors;
  tensors.reserve(saved.tensors.size());
  for (auto& [stored, copies] : saved.tensors) {
    tensors.push_back({stored.name, stored.dtype, stored.shape, std::move(stored.pieces)});
    tensors.back().spare_copies = std::move(copies);
  }
  Mover mover(job, storage, saved.files, opened.hardware, opened.mover.settings(),
              opened.journal.timeline);
  report_drift(mover, saved.files, tensors, verdict);
}

}  // namespace

void add_opening_warnings(const Checkpoint& checkpoint, Verdict& verdict) {
  if (!checkpoint.misfit.empty())
    verdict.warnings.push_back({"architecture", "", misfit_warning(checkpoint)});
  for (const std::string& warning : checkpoint.overlay_warnings)
    verdict.warnings.push_back({"adapter", "", warning});
}

Verdict verify_checkpoint(Job& job, const std::string& path, const Options& options) {
  Opened opened(job, path, host_only(options));
  const Checkpoint& checkpoint = opened.checkpoint;
  Verdict verdict{std::ssize(checkpoint.tensors)};
  if (!checkpoint.missing.empty())
    verdict.warnings.push_back({"missing", "", missing_tensors_warning(checkpoint)});
  add_opening_warnings(checkpoint, verdict);
  job.enter("verify", checkpoint.bytes());
  scan_values(opened.mover, checkpoint, verdict);
  if (checkpoint.format == "tpload") {
    check_saved_files(job, opened, verdict);
  } else {
    report_drift(opened.mover, checkpoint.files, checkpoint.tensors, verdict);
  }
  return verdict;
}

}  // namespace tpload
