#pragma once

#include <deque>

#include "core/json.h"
#include "pipeline/move/band_stream.h"
#include "placement/placement.h"
#include "store/local/drafts.h"

namespace tpload {

/// One rank's offload folder, as accelerate reads it: a raw NAME.dat for each tensor, and an index.
/// At no time does the index list a file that is not complete.
class OffloadFolder {
 public:
  /// If this rank has tensors on disk, it makes their folder, in a job one within `root`, and takes
  /// them out of any index that is there. The other entries stay. The references outlive it.
  OffloadFolder(const std::string& root, Mover& mover, const Checkpoint& checkpoint,
                const Placement& placement);

  /// After a failure, removes the files that the index does not list.
  ~OffloadFolder();
  OffloadFolder(const OffloadFolder&) = delete;
  OffloadFolder& operator=(const OffloadFolder&) = delete;

  /// Streams the tensors from the checkpoint into their files, and then lists them.
  void fill();

 private:
  void add_tensor(BandStream& stream, std::size_t tensor) const;
  std::vector<std::string> files_of(std::size_t tensor) const;
  void write_index() const;

  std::string path_;
  Mover& mover_;
  const Checkpoint& checkpoint_;
  const Placement& placement_;
  std::vector<std::size_t> unlisted_;  ///< The tensors that are still to be written.
  std::deque<Draft> drafts_;           ///< Their files.
  SortedJson index_;
};

}  // namespace tpload
