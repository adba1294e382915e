#pragma once

#include <string>

#include "job/job.h"

namespace tpload {

/// A folder that a job fills, on shared storage or on each host's own. It is marked as unfinished
/// from before the first file until after the last. Every call is collective.
class OutputFolder {
 public:
  /// Changes nothing yet. Refuses a folder that holds anything, unless that is an unfinished save or
  /// `force` is set; what it holds then stays until the new contents are whole.
  OutputFolder(Job& job, std::string path, bool force = false);

  const std::string& path() const { return path_; }

  /// Makes and marks the folder, and clears out what an unfinished save left.
  void begin();

  /// Call it once all files are on the disk.
  void finish();

 private:
  void require_usable() const;

  Job& job_;
  std::string path_;
  bool leads_host_ = true;
};

}  // namespace tpload
