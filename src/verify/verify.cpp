#include "verify/verify.h"

#include <set>

#include "core/byte_size.h"
#include "core/errors.h"
#include "formats/saved.h"
#include "verify/comparison.h"
#include "verify/gather.h"
#include "verify/tensor_digests.h"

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

/// One pass over all that a load would read.
class ValueScan {
 public:
  ValueScan(Source& source, Verdict& verdict)
      : source_(source),
        checkpoint_(source.checkpoint()),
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
    BandStream stream(source_.job(), source_.options().staging, BandStream::Turns::dealt,
                      "verifying");
    for (std::size_t i = 0; i < checkpoint_.tensors.size(); ++i) {
      const LogicalTensor& tensor = checkpoint_.tensors[i];
      for (std::size_t piece = 0; piece < tensor.pieces.size(); ++piece) {
        stream.add({{&source_.mover(), &tensor, tensor.dtype}}, tensor.pieces[piece].view.box,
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
    const DigestCheck check = digests_->check(source_.job());
    verdict_.digests_checked = check.checked;
    for (const DigestMismatch& mismatch : check.mismatches) {
      verdict_.errors.push_back(
          {"digest", checkpoint_.tensors[mismatch.tensor].name, describe(checkpoint_, mismatch)});
    }
    if (!check.warning.empty()) verdict_.warnings.push_back({"digest", "", check.warning});
  }

  void report_non_finite() {
    const std::vector<NonFinite> counts = sum_over_ranks(source_.job(), non_finite_);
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
    for (const ZeroRun& run : joined_runs(gather_items(source_.job(), zeros_))) {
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

  Source& source_;
  const Checkpoint& checkpoint_;
  Verdict& verdict_;
  std::optional<TensorDigests> digests_;
  std::mutex mutex_;
  std::vector<NonFinite> non_finite_;
  std::vector<ZeroRun> zeros_;
};

/// Warns once for each tensor, of the spare copy that is furthest from what is loaded.
void report_drift(Source& source, Mover& mover, const std::vector<SourceFile>& files,
                  const std::vector<LogicalTensor>& tensors, Verdict& verdict) {
  std::vector<std::pair<const LogicalTensor*, LogicalTensor>> spares;
  for (const LogicalTensor& tensor : tensors) {
    for (const Piece& piece : tensor.spare_copies)
      spares.emplace_back(&tensor, LogicalTensor{tensor.name, tensor.dtype, tensor.shape, {piece}});
  }
  Comparison comparison(source.job(), source.options().staging, spares.size());
  for (std::size_t i = 0; i < spares.size(); ++i) {
    const auto& [loaded, spare] = spares[i];
    comparison.add(i, {&mover, loaded}, {&mover, &spare}, spare.pieces[0].view.box);
  }
  const std::vector<Difference> differences = comparison.finish();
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
void check_saved_files(Source& source, Verdict& verdict) {
  Job& job = source.job();
  const std::string& folder = source.checkpoint().folder;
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
  Mover mover(job, storage, saved.files, source.hardware(), source.options(), source.timeline());
  report_drift(source, mover, saved.files, tensors, verdict);
}

/// A checkpoint's tensors, and their ties, by the architecture's names for them.
struct NamedTensors {
  explicit NamedTensors(const Checkpoint& checkpoint) {
    const auto name = [&](int rule, const std::string& stored) {
      return rule < 0 ? stored : checkpoint.model->tensors[rule].name;
    };
    for (const LogicalTensor& tensor : checkpoint.tensors) {
      by_name[stored_names.emplace_back(name(tensor.rule, tensor.name))] = &tensor;
      for (const LogicalTensor::Tie& tie : tensor.ties) by_name[name(tie.rule, tie.name)] = &tensor;
    }
  }

  const LogicalTensor* find(const std::string& name) const {
    const auto found = by_name.find(name);
    return found == by_name.end() ? nullptr : found->second;
  }

  std::vector<std::string> stored_names;
  std::map<std::string, const LogicalTensor*> by_name;
};

/// Empty if they are the same. A tensor that a side lacks is null.
std::optional<Finding> difference_found(const std::string& name, const LogicalTensor* ours,
                                        const LogicalTensor* theirs, const Difference& difference) {
  const std::string tensor = "tensor " + in_quotes(name);
  if (ours == nullptr || theirs == nullptr) {
    return Finding{"missing", name,
                   cat(tensor, " is only in the ", ours != nullptr ? "first" : "second")};
  }
  if (ours->shape != theirs->shape) {
    return Finding{"shape", name,
                   cat(tensor, " has shape ", ours->shape, " in the first, and ", theirs->shape,
                       " in the second")};
  }
  const std::string amount = describe(difference, ours->shape.product());
  if (ours->dtype != theirs->dtype) {
    return Finding{"dtype", name,
                   cat(tensor, " is ", ours->dtype, " in the first and ", theirs->dtype,
                       " in the second, and its values differ in ", amount),
                   difference};
  }
  if (difference.elements == 0) return std::nullopt;
  return Finding{"values", name, cat(tensor, " differs in ", amount), difference};
}

}  // namespace

Verdict verify_checkpoint(Job& job, const std::string& path, Options options) {
  const std::unique_ptr<Source> source = open_on_host(job, path, options, "");
  const Checkpoint& checkpoint = source->checkpoint();
  Verdict verdict{std::ssize(checkpoint.tensors)};
  if (!checkpoint.missing.empty())
    verdict.warnings.push_back({"missing", "", missing_tensors_warning(checkpoint)});
  job.enter("verify", checkpoint.bytes());
  ValueScan(*source, verdict).run();
  if (checkpoint.format == "tpload") {
    check_saved_files(*source, verdict);
  } else {
    report_drift(*source, source->mover(), checkpoint.files, checkpoint.tensors, verdict);
  }
  return verdict;
}

Verdict compare_checkpoints(Job& job, const std::string& path, const std::string& other_path,
                            Options options) {
  Options other_options = options;
  const std::unique_ptr<Source> first = open_on_host(job, path, options, "hf");
  const std::unique_ptr<Source> second = open_on_host(job, other_path, other_options, "hf");
  const NamedTensors ours(first->checkpoint());
  const NamedTensors theirs(second->checkpoint());
  std::vector<std::string> names = ours.stored_names;
  const std::set<std::string> listed(names.begin(), names.end());
  std::ranges::copy_if(theirs.stored_names, std::back_inserter(names),
                       [&](const std::string& name) { return !listed.contains(name); });

  job.enter("compare", first->checkpoint().bytes());
  Comparison comparison(job, options.staging, names.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    const LogicalTensor* a = ours.find(names[i]);
    const LogicalTensor* b = theirs.find(names[i]);
    if (a != nullptr && b != nullptr && a->shape == b->shape)
      comparison.add(i, {&first->mover(), a}, {&second->mover(), b}, Box::whole(a->shape));
  }
  const std::vector<Difference> differences = comparison.finish();
  Verdict verdict{std::ssize(names)};
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (auto finding =
            difference_found(names[i], ours.find(names[i]), theirs.find(names[i]), differences[i]))
      verdict.errors.push_back(std::move(*finding));
  }
  return verdict;
}

}  // namespace tpload
