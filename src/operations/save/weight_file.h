#pragma once

#include "formats/saved/manifest.h"
#include "formats/torch/torch_archive.h"
#include "operations/save/file_plan.h"
#include "pipeline/check/digest.h"
#include "pipeline/move/band_stream.h"

namespace tpload {

/// A file of weights that is filled in any order. What is never written, such as padding, is zero.
class WeightFile {
 public:
  /// A torch.save zip if `planned` has a name in ".pth", else safetensors. In the zip, tied tensors
  /// appear under all their names.
  WeightFile(const std::string& path, const PlannedFile& planned, const Checkpoint& checkpoint,
             const Placement& placement);

  /// `entry` is an index into the planned tensors. `part` is in the coordinates of the rank's
  /// tensor, and is one run of bytes both in memory and there. Any thread may call this.
  void write(std::size_t entry, const Memory& part);

  /// Returns once the file is on the disk.
  void finish();

  /// For a finished safetensors file.
  Manifest::RankFile record() const { return {name_, rank_, digest_text(digest_), label_}; }

 private:
  void write_header();

  std::string name_;
  int rank_;
  std::optional<int> saved_part_;
  std::string label_;
  std::vector<FileTensor> entries_;
  OutputFile file_;
  std::optional<TorchArchive> archive_;
  std::atomic<Digest> digest_ = 0;
};

/// Finishes the files on `pool`'s threads, so that the rank stays in touch while the disk catches
/// up, and adds their records.
void finish_files(Job& job, WorkerPool& pool, std::deque<WeightFile>& files, int64_t bytes_done,
                  std::vector<Manifest::RankFile>& records);

}  // namespace tpload
