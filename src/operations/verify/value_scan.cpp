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

class ValueScan {
 public:
  ValueScan(Mover& mover, const Checkpoint& checkpoint, Verdict& verdict)
      : mover_(mover),
        checkpoint_(checkpoint),
        verdict_(verdict),
        non_finite_(checkpoint_.tensors.size()) {
    if (!checkpoint_.recorded_digests.empty()) digests_.emplace(checkpoint_);
  }

  void run() {
    read_everything();
    if (digests_) report_digests();
    report_non_finite();
    report_zeros();
  }

 private:
  void read_everything() {
    BandStream stream(mover_.job(), mover_.settings().staging, BandStream::Turns::dealt,
                      "verifying");
    for (std::size_t i = 0; i < checkpoint_.tensors.size(); ++i) {
      const LogicalTensor& tensor = checkpoint_.tensors[i];
      for (std::size_t piece = 0; piece < tensor.pieces.size(); ++piece) {
        stream.add({{&mover_, &tensor, tensor.dtype}}, tensor.pieces[piece].view.box,
                   [this, i, piece](std::span<const Memory> bands) { scan(i, piece, bands[0]); });
      }
    }
    stream.finish();
  }

  void scan(std::size_t index, std::size_t piece, const Memory& band) {
    const LogicalTensor& tensor = checkpoint_.tensors[index];
    if (digests_) digests_->add(index, band);
    const NonFinite non_finite = count_non_finite(band);
    const std::vector<Range> zeros = zero_runs(band, shortest_suspect_zeros(tensor));
    const int64_t start =
        View::dense(tensor.pieces[piece].view.box, tensor.dtype).narrowed(band.view.box).offset;
    const std::lock_guard lock(mutex_);
    non_finite_[index] += non_finite;
    for (const Range& run : zeros)
      zeros_.push_back({index, piece, start + run.begin, start + run.end});
  }

  void report_digests() {
    const DigestCheck check = digests_->check(mover_.job());
    verdict_.digests_checked = check.checked;
    for (const DigestMismatch& mismatch : check.mismatches) {
      verdict_.errors.push_back(
          {"digest", checkpoint_.tensors[mismatch.tensor].name, describe(checkpoint_, mismatch)});
    }
    if (!check.warning.empty()) verdict_.warnings.push_back({"digest", "", check.warning});
  }

  void report_non_finite() {
    const std::vector<NonFinite> counts = sum_over_ranks(mover_.job(), non_finite_);
    for (std::size_t i = 0; i < counts.size(); ++i) {
      const std::string& name = checkpoint_.tensors[i].name;
      const auto warn = [&](const char* kind, int64_t count, const char* what) {
        if (count == 0) return;
        verdict_.warnings.push_back(
            {kind, name,
             cat("tensor ", in_quotes(name), " holds ", what, " in ", counted(count, "element"))});
      };
      warn("nan", counts[i].nans, "NaN");
      warn("infinity", counts[i].infinities, "infinity");
    }
  }

  void report_zeros() {
    std::map<std::size_t, ZeroRun> longest;
    for (const ZeroRun& run : joined_runs(gather_items(mover_.job(), zeros_))) {
      if (run.end - run.begin < shortest_suspect_zeros(checkpoint_.tensors[run.tensor])) continue;
      ZeroRun& kept = longest[run.tensor];
      if (run.end - run.begin > kept.end - kept.begin) kept = run;
    }
    for (const auto& [index, run] : longest) {
      const LogicalTensor& tensor = checkpoint_.tensors[index];
      verdict_.warnings.push_back(
          {"zeros", tensor.name,
           cat(file_list(checkpoint_, {tensor.pieces[run.piece].file}), ": tensor ",
               in_quotes(tensor.name), " holds a run of ", format_byte_size(run.end - run.begin),
               " of zeros, as a broken download leaves; compare the file with its source")});
    }
  }

  Mover& mover_;
  const Checkpoint& checkpoint_;
  Verdict& verdict_;
  std::optional<TensorDigests> digests_;
  std::mutex mutex_;
  std::vector<NonFinite> non_finite_;
  std::vector<ZeroRun> zeros_;
};

}  // namespace

void scan_values(Mover& mover, const Checkpoint& checkpoint, Verdict& verdict) {
  ValueScan(mover, checkpoint, verdict).run();
}

}  // namespace tpload
