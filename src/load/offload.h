#pragma once

#include "core/json.h"
#include "load/source.h"
#include "placement/placement.h"

namespace tpload {

/// One rank's offload folder, as accelerate reads it: a raw NAME.dat for each tensor, and an index.
/// At no time does the index list a file that is not complete.
class OffloadFolder {
 public:
  /// Makes the folder, and takes this rank's `tensors` out of any index that is there. The other
  /// entries stay. `source` and `placement` outlive it.
  OffloadFolder(std::string path, Source& source, const Placement& placement,
                std::vector<std::size_t> tensors);

  const std::string& path() const { return path_; }

  /// Streams the tensors from the checkpoint into their files, and then lists them.
  void fill();

 private:
  void write_tensor(std::size_t tensor, std::vector<std::byte>& buffer);
  void read_window(std::size_t tensor, const Memory& window);
  void write_index() const;
  std::string file_of(const std::string& name) const { return path_join(path_, name + ".dat"); }

  std::string path_;
  Source& source_;
  const Placement& placement_;
  std::vector<std::size_t> tensors_;
  SortedJson index_;
};

}  // namespace tpload
