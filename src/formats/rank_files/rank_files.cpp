#include <algorithm>
#include <unordered_map>

#include "core/errors.h"
#include "formats/readers.h"
#include "formats/weight_files.h"

namespace tpload {

void read_rank_files(Storage& storage, const std::vector<std::vector<std::string>>& names,
                     Catalog& catalog) {
  std::vector<std::string> paths;
  for (const auto& parts : names) {
    for (const std::string& name : parts) paths.push_back(path_join(catalog.folder, name));
  }
  auto contents = read_weight_files(storage, paths, catalog);
  std::size_t file = 0;
  for (const auto& parts : names) {
    std::vector<StoredTensor>& shard = catalog.shards.emplace_back();
    std::unordered_map<std::string, std::size_t> found_in;
    for (std::size_t part = 0; part < parts.size(); ++part, ++file) {
      // safetensors puts its widest tensors first, and the first one may set the model's dtype.
      if (catalog.format != "safetensors" && paths[file].ends_with(".safetensors")) {
        std::ranges::sort(contents[file], {}, &StoredTensor::name);
      }
      for (StoredTensor& tensor : contents[file]) {
        if (parts.size() > 1 && !found_in.emplace(tensor.name, file).second) {
          throw failure("tensor ", in_quotes(tensor.name), " is in both ",
                        printable(paths[found_in[tensor.name]]), " and ", printable(paths[file]),
                        "; remove the file that belongs to another checkpoint");
        }
        shard.push_back(std::move(tensor));
      }
    }
  }
  catalog.saved_tp = static_cast<int>(names.size());
}

}  // namespace tpload
