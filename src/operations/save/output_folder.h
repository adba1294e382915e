#pragma once

#include <memory>
#include <string>

#include "checkpoint/checkpoint.h"
#include "job/job.h"
#include "store/local/descriptor.h"

namespace tpload {

/// A folder that a job fills, on shared storage or on each host's own. Files are written in a
/// subfolder, and moved up once all are on the disk. Whenever the folder holds no whole checkpoint,
/// old or new, it is marked as unfinished.
class OutputFolder {
 public:
  /// Collective, and changes nothing yet. Refuses a folder that holds anything, unless that is an
  /// unfinished save or `force` is set; what it holds then stays until the new contents are whole.
  OutputFolder(Job& job, std::string path, bool force = false);

  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  const std::string& path() const { return path_; }

  /// Refuses a folder that holds any of the files of `source`.
  void require_apart_from(const Checkpoint& source) const;

  /// Collective. Makes the folder, and clears out what an earlier attempt left. If the job then
  /// fails, what was written is removed, unless the old checkpoint is already being removed.
  void begin(const Checkpoint& source);

  /// Where this rank is to write a file of the folder. Rank 0's files appear last, in this order.
  std::string add_file(const std::string& name);

  /// Collective. Call it once all files are on the disk. It removes the weights, config and
  /// tokenizer of any checkpoint that was there, and leaves other files alone.
  void finish() {
    job_.uninterrupted([&] { swap_in_draft(); });
  }

 private:
  struct Writing;

  /// Returns whether it holds something to keep for now.
  bool require_usable() const;
  Descriptor lock_marker(const std::string& folder) const;
  void claim();
  void own_draft();
  void swap_in_draft();
  void remove_old_checkpoint() const;
  void move_files_up() const;
  void by_host_leaders(const std::function<void()>& work);

  Job& job_;
  std::string path_;
  std::string draft_;
  bool force_;
  bool leads_host_ = true;
  std::shared_ptr<Writing> writing_;  ///< Shared with the job, which undoes it.
};

}  // namespace tpload
