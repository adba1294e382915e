#include "operations/verify/value_scan.h"

#include <mutex>

#include "core/byte_size.h"
#include "core/text.h"
#include "pipeline/check/tensor_digests.h"
#include "pipeline/move/band_stream.h"

namespace tpload {
namespace {

/// A download leaves whole blocks empty. Biases and integers hold longer runs of zeros by right.
int64_t shortest_suspect_zeros(const LogicalTensor& tensor) {
  return is_castable(tensor.dtype) && tensor.shape.size() > 1 ? 4 * kKiB : 64 * kKiB;
}

/// In bytes from the start of a piece, row-major.
struct ZeroRun {
  std::size_t tensor = 0;
  std::size_t piece = 0;
  int64_t begin = 0;
  int64_t end = 0;

  auto fields() { return std::tie(tensor, piece, begin, end); }
  auto operator<=>(const ZeroRun&) const = default;
};

/// Joins the runs that the edges of bands cut apart.
std::vector<ZeroRun> joined_runs(std::vector<ZeroRun> runs) {
  std::ranges::sort(runs);
  std::vector<ZeroRun> joined;
  for (const ZeroRun& run : runs) {
    if (!joined.empty() && joined.back().tensor == run.tensor && joined.back().piece == run.piece &&
        joined.back().end == run.begin) {
      joined.back().end = run.end;
    } else {
      joined.push_back(run);
    }
  }
  return joined;
}

void report_digests(Job& job, const Checkpoint& checkpoint, const TensorDigests& digests,
                    Verdict& verdict) {
  const DigestCheck check = digests.check(job);
  verdict.digests_checked = check.checked;
  for (const DigestMismatch& mismatch : check.mismatches) {
    verdict.errors.push_back(
        {"digest", checkpoint.tensors[mismatch.tensor].name, describe(checkpoint, mismatch)});
  }
  if (!check.warning.empty()) verdict.warnings.push_back({"digest", "", check.warning});
}

void report_non_finite(const Checkpoint& checkpoint, const std::vector<NonFinite>& counts,
                       Verdict& verdict) {
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const std::string& name = checkpoint.tensors[i].name;
    const auto warn = [&](const char* kind, int64_t count, const char* what) {
      if (count == 0) return;
      verdict.warnings.push_back(
          {kind, name,
           cat("tensor ", in_quotes(name), " holds ", what, " in ", counted(count, "element"))});
    };
    warn("nan", counts[i].nans, "NaN");
    warn("infinity", counts[i].infinities, "infinity");
  }
}

void report_zeros(const Checkpoint& checkpoint, std::vector<ZeroRun> runs, Verdict& verdict) {
  std::map<std::size_t, ZeroRun> longest;
  for (const ZeroRun& run : joined_runs(std::move(runs))) {
    if (run.end - run.begin < shortest_suspect_zeros(checkpoint.tensors[run.tensor])) continue;
    ZeroRun& kept = longest[run.tensor];
    if (run.end - run.begin > kept.end - kept.begin) kept = run;
  }
  for (const auto& [index, run] : longest) {
    const LogicalTensor& tensor = checkpoint.tensors[index];
    verdict.warnings.push_back(
        {"zeros", tensor.name,
         cat(file_list(checkpoint, {tensor.pieces[run.piece].file}), ": tensor ",
             in_quotes(tensor.name), " holds a run of ", format_byte_size(run.end - run.begin),
             " of zeros, as a broken download leaves; compare the file with its source")});
  }
}

}  // namespace

void scan_values(Mover& mover, const Checkpoint& checkpoint, Verdict& verdict) {
  Job& job = mover.job();
  std::optional<TensorDigests> digests;
  if (!checkpoint.recorded_digests.empty()) digests.emplace(checkpoint);
  std::mutex mutex;
  std::vector<NonFinite> non_finite(checkpoint.tensors.size());
  std::vector<ZeroRun> zeros;
  const auto scan = [&](std::size_t index, std::size_t piece, const Memory& band) {
    const LogicalTensor& tensor = checkpoint.tensors[index];
    if (digests) digests->add(index, band);
    const NonFinite count = count_non_finite(band);
    const std::vector<Range> runs = zero_runs(band, shortest_suspect_zeros(tensor));
    const int64_t start =
        View::dense(tensor.pieces[piece].view.box, tensor.dtype).narrowed(band.view.box).offset;
    const std::lock_guard lock(mutex);
    non_finite[index] += count;
    for (const Range& run : runs)
      zeros.push_back({index, piece, start + run.begin, start + run.end});
  };
  BandStream stream(mover, BandStream::Turns::dealt, "verifying");
  for (std::size_t i = 0; i < checkpoint.tensors.size(); ++i) {
    const LogicalTensor& tensor = checkpoint.tensors[i];
    for (std::size_t piece = 0; piece < tensor.pieces.size(); ++piece) {
      stream.add({{&mover, &tensor, tensor.dtype}}, tensor.pieces[piece].view.box,
                 [&scan, i, piece](std::span<const Memory> bands) { scan(i, piece, bands[0]); });
    }
  }
  stream.finish();
  if (digests) report_digests(job, checkpoint, *digests, verdict);
  report_non_finite(checkpoint, sum_over_ranks(job, non_finite), verdict);
  report_zeros(checkpoint, gather_items(job, zeros), verdict);
}

}  // namespace tpload
