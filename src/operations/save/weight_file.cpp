#include "operations/save/weight_file.h"

#include "formats/read_back.h"
#include "formats/safetensors/safetensors.h"

namespace tpload {

WeightFile::WeightFile(const std::string& path, const PlannedFile& planned,
                       const Checkpoint& checkpoint, const Placement& placement)
    : name_(planned.name), rank_(planned.rank), saved_part_(planned.saved_part), file_(path) {
  within(name_, [&] { check_tensors_in_file(planned.tensors.size()); });
  std::vector<Alias> aliases;
  for (const std::size_t index : planned.tensors) {
    const LogicalTensor& tensor = checkpoint.tensors[index];
    for (const LogicalTensor::Tie& tie : tensor.ties)
      aliases.push_back({tie.name, entries_.size()});
    entries_.push_back({tensor.name, placement.view(rank_, index)});
  }
  if (name_.ends_with(".pth")) {
    within(name_, [&] { archive_.emplace(entries_, aliases); });
    return;
  }
  if (saved_part_) label_ = rank_file_label(rank_, *saved_part_, digest_text(0));
  const std::string header = lay_out_safetensors(entries_, label_);
  within(name_, [&] { read_back_safetensors_header(header); });

  // The file gets its length even if it ends in padding.
  int64_t end = 0;
  for (const FileTensor& entry : entries_) end = std::max(end, entry.view.byte_range().end);
  if (end > std::ssize(header)) file_.write(end - 1, std::string(1, '\0'));
}

void WeightFile::write(std::size_t entry, const Memory& part) {
  const int64_t offset = entries_[entry].view.narrowed(part.view.box).offset;
  if (archive_) {
    archive_->note_data(entry, offset, part.data(), part.view.bytes());
  } else {
    digest_ += digest_bytes(part.data(), part.view.bytes(), offset);
  }
  file_.write(offset, part.data(), part.view.bytes());
}

/// It comes last, since the label depends on the data. Its length does not.
void WeightFile::write_header() {
  std::string header = lay_out_safetensors(entries_, label_);
  if (saved_part_) {
    label_ = rank_file_label(rank_, *saved_part_, digest_text(digest_ + digest_bytes(header, 0)));
    header = lay_out_safetensors(entries_, label_);
  }
  digest_ += digest_bytes(header, 0);
  file_.write(0, header);
}

void WeightFile::finish() {
  if (archive_) {
    archive_->write_frame(file_);
  } else {
    write_header();
  }
  file_.finish();
}

void finish_files(Job& job, WorkerPool& pool, std::deque<WeightFile>& files, int64_t bytes_done,
                  std::vector<Manifest::RankFile>& records) {
  const PendingPtr tasks =
      pool.run(files.size(), [&](std::size_t file, int /*worker*/) { files[file].finish(); });
  await_tasks(job, pool, tasks, bytes_done, "syncing its files");
  for (const WeightFile& file : files) records.push_back(file.record());
}

}  // namespace tpload
