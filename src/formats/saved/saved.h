#pragma once

#include "formats/catalog.h"
#include "formats/saved/manifest.h"
#include "store/storage.h"

namespace tpload {

Manifest read_manifest(Storage& storage, const std::string& folder);

/// All of a saved folder, with the copies that a load leaves out.
struct SavedReplicas {
  struct Tensor {
    StoredTensor loaded;
    std::vector<Piece> other_copies;
  };

  std::vector<SourceFile> files;
  std::vector<Tensor> tensors;
};

SavedReplicas read_saved_replicas(Storage& storage, const std::string& folder);

}  // namespace tpload
