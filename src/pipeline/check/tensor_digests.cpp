#include "pipeline/check/tensor_digests.h"

#include <set>

#include "core/address.h"
#include "core/errors.h"
#include "core/lists.h"
#include "core/worker_pool.h"
#include "formats/saved/saved.h"
#include "formats/weight_files.h"
#include "job/job_storage.h"

namespace tpload {
namespace {

std::string digest_of_file(Job& job, const File& file) {
  std::vector<std::byte> buffer(is_address(file.path()) ? 4 * kMiB : 512 * kKiB);
  Digest sum = 0;
  for (int64_t done = 0; done < file.size(); done += std::ssize(buffer)) {
    const Range range{done, std::min(done + std::ssize(buffer), file.size())};
    file.read_into(range, buffer.data());
    sum += digest_bytes(buffer.data(), range.size(), done);
    if (!WorkerPool::is_in_task()) job.poll(0, true, "checking files");
  }
  return digest_text(sum);
}

/// Keeps, of each mismatch's files, those that are damaged, if any is.
void narrow_blame(Job& job, const Checkpoint& checkpoint, std::vector<DigestMismatch>& mismatches) {
  std::set<std::string> suspects;
  for (const DigestMismatch& mismatch : mismatches) {
    for (const int file : mismatch.files) suspects.insert(checkpoint.files[file].path);
  }
  if (suspects.empty() || checkpoint.format != "tpload") return;
  const std::vector<std::string> damaged =
      damaged_files(job, checkpoint.folder, std::vector(suspects.begin(), suspects.end()));
  const auto is_whole = [&](int file) {
    return std::ranges::count(damaged, checkpoint.files[file].path) == 0;
  };
  for (DigestMismatch& mismatch : mismatches) {
    mismatch.is_in_files = !std::ranges::all_of(mismatch.files, is_whole);
    if (mismatch.is_in_files) std::erase_if(mismatch.files, is_whole);
  }
}

}  // namespace

TensorDigests::TensorDigests(const Checkpoint& checkpoint)
    : checkpoint_(checkpoint), map_(checkpoint), sums_(map_.tensors().size()) {}

void TensorDigests::add(std::size_t tensor, const Memory& memory) {
  map_.for_each_part(tensor, memory,
                     [&](std::size_t canonical, const Memory& part, const View& positions) {
                       sums_.add(canonical, digest_elements(part, positions), part.view.box);
                     });
}

std::vector<std::pair<std::string, std::string>> TensorDigests::combine(Job& job) const {
  const auto sums = sums_.of_job(job);
  std::vector<std::pair<std::string, std::string>> named;
  named.reserve(sums.size());
  for (std::size_t i = 0; i < sums.size(); ++i)
    named.emplace_back(map_.tensors()[i].name, digest_text(sums[i].digest));
  return named;
}

DigestCheck TensorDigests::check(Job& job,
                                 const std::function<bool(std::size_t)>& was_added) const {
  DigestCheck check;
  std::map<std::string, std::string> unmet = checkpoint_.recorded_digests;
  const std::vector<DigestSum> found = sums_.of_job(job);
  for (std::size_t i = 0; i < found.size(); ++i) {
    const auto& [name, shape, holder] = map_.tensors()[i];
    const auto recorded = unmet.extract(name);
    if (!recorded) continue;
    ++check.checked;
    const Digest expected = std::stoull(recorded.mapped(), nullptr, 16);
    if (found[i].digest == expected * found[i].times(shape.product())) continue;
    if (was_added && !was_added(holder)) continue;
    const LogicalTensor& tensor = checkpoint_.tensors[holder];
    check.mismatches.push_back({name, holder, files_holding(tensor, Box::whole(tensor.shape))});
  }
  narrow_blame(job, checkpoint_, check.mismatches);
  // A fused layout keeps one copy of what its parts have in common, such as a group index.
  if (checkpoint_.model) {
    for (const ModelTensor& tensor : checkpoint_.model->tensors) unmet.erase(tensor.name);
  }
  if (!unmet.empty()) {
    check.warning = cat("no tensor goes with ", counted(std::ssize(unmet), "recorded digest"),
                        ", such as that of ", in_quotes(unmet.begin()->first),
                        "; pass the --model that the folder was saved with");
  }
  return check;
}

std::vector<std::string> damaged_files(Job& job, const std::string& folder,
                                       const std::optional<std::vector<std::string>>& among) {
  JobStorage storage(job, folder);
  const Entry there = storage.look(folder);
  if (among && !there.has_file(kManifestName)) return {};
  std::vector<std::string> paths;
  std::vector<std::string> recorded;
  for (const Manifest::RankFile& file : read_manifest(storage, folder).files) {
    std::string path = path_inside(folder, file.name);
    if (among && (std::ranges::count(*among, path) == 0 || !there.has_file(file.name))) continue;
    paths.push_back(std::move(path));
    recorded.push_back(file.digest);
  }
  const std::vector<Parsed> found =
      storage.parse_each(paths, [&](const File& file) { return digest_of_file(job, file); });
  std::vector<std::string> damaged;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!found[i].error.empty()) throw failure(printable(paths[i]), ": ", found[i].error);
    if (found[i].result != recorded[i]) damaged.push_back(paths[i]);
  }
  return damaged;
}

void require_whole_files(Job& job, const Checkpoint& checkpoint) {
  const std::vector<std::string> paths = transformed(checkpoint.files, &SourceFile::path);
  std::set<std::string> seen;
  for (const std::string& path : paths) {
    const std::string folder = folder_of(path);
    if (!seen.insert(folder).second) continue;
    const std::vector<std::string> damaged = damaged_files(job, folder, paths);
    if (damaged.empty()) continue;
    throw failure(printable(damaged.front()), ": does not have its recorded digest",
                  damage_advice(damaged.size()));
  }
}

std::string file_list(const Checkpoint& checkpoint, const std::vector<int>& files) {
  const auto path = [&](int file) { return printable(checkpoint.files[file].path); };
  return join(transformed(files, path), ", ", 4);
}

std::vector<int> files_holding(const LogicalTensor& tensor, const Box& box) {
  std::set<int> files;
  for (const Piece& piece : tensor.pieces) {
    if (intersect(piece.view.box, box)) files.insert(piece.file);
  }
  return {files.begin(), files.end()};
}

std::string describe(const Checkpoint& checkpoint, const DigestMismatch& mismatch) {
  const std::string& holder = checkpoint.tensors[mismatch.tensor].name;
  return cat(file_list(checkpoint, mismatch.files), ": tensor ", in_quotes(holder),
             " does not have its recorded digest",
             holder == mismatch.name ? "" : cat(" (that of ", in_quotes(mismatch.name), ')'));
}

std::string damage_advice(std::size_t count) {
  return cat(count > 1 ? cat(", nor do ", count - 1, " more, which `tpload verify` lists") : "",
             "; a file is damaged or in another's place, so copy or save the checkpoint again");
}

}  // namespace tpload
