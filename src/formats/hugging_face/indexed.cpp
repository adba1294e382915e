#include <set>
#include <unordered_map>

#include "core/errors.h"
#include "core/lists.h"
#include "formats/hugging_face/weight_index.h"
#include "formats/readers.h"
#include "formats/series.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

/// An index that was edited by hand may leave out a whole file of those that it numbers.
std::vector<std::string> files_to_read(const Entry& folder, const WeightIndex& index) {
  std::set<std::string, decltype(&natural_less)> names(index.files.begin(), index.files.end(),
                                                       natural_less);
  for (const Series& parts : find_series(folder.files, kIndexedParts)) {
    const auto listed = [&](const std::string& name) { return names.contains(name); };
    if (std::ranges::any_of(parts.names, listed)) {
      names.insert(parts.names.begin(), parts.names.end());
    }
  }
  return {names.begin(), names.end()};
}

/// The index settles which copy of a tensor counts. One that it omits still loads, as in
/// transformers.
class IndexedTensors {
 public:
  IndexedTensors(const WeightIndex& index, const std::string& index_name, Catalog& catalog)
      : index_(index), index_name_(printable(index_name)), catalog_(catalog) {
    listed_.reserve(index.tensors.size());
    for (const auto& [tensor, file] : index.tensors) listed_[tensor] = {&index.files[file]};
    catalog.shards.emplace_back().reserve(listed_.size());
  }

  void add(StoredTensor tensor, const std::string& file) {
    if (const auto listed = listed_.find(tensor.name); listed == listed_.end()) {
      if (const auto [first, fresh] = omitted_.emplace(tensor.name, file); !fresh) {
        throw failure("tensor ", in_quotes(tensor.name), " is in both ", shown(first->second),
                      " and ", shown(file), "; name the right one in ", index_name_);
      }
    } else if (*listed->second.file == file) {
      listed->second.found = true;
      ++found_;
    } else {
      catalog_.skipped.push_back(cat(tensor.name, " in ", file));
      return;
    }
    catalog_.shards.back().push_back(std::move(tensor));
  }

  void check_all_found() const {
    if (found_ == listed_.size()) return;
    for (const auto& entry : index_.tensors) {
      if (const Listed& listed = listed_.at(entry.first); !listed.found) {
        throw failure(shown(*listed.file), ": lacks tensor ", in_quotes(entry.first), ", which ",
                      index_name_, " puts there; they come from different revisions, so ",
                      "download both again");
      }
    }
  }

 private:
  struct Listed {
    const std::string* file = nullptr;
    bool found = false;
  };

  std::string shown(const std::string& file) const {
    return printable(path_join(catalog_.folder, file));
  }

  const WeightIndex& index_;
  std::string index_name_;
  Catalog& catalog_;
  std::unordered_map<std::string_view, Listed> listed_;
  std::unordered_map<std::string, std::string> omitted_;
  std::size_t found_ = 0;
};

}  // namespace

void read_indexed(Storage& storage, const std::string& index_name, Catalog& catalog) {
  const std::string index_path = path_join(catalog.folder, index_name);
  std::string text = storage.read_text(index_path);
  const WeightIndex index =
      within(printable(index_path), [&] { return parse_weight_index(std::move(text)); });
  const std::vector<std::string> files = files_to_read(storage.look(catalog.folder), index);
  const auto paths =
      transformed(files, [&](const auto& file) { return path_join(catalog.folder, file); });

  auto contents = read_weight_files(storage, paths, catalog);
  IndexedTensors tensors(index, index_name, catalog);
  for (std::size_t i = 0; i < files.size(); ++i) {
    for (StoredTensor& tensor : contents[i]) tensors.add(std::move(tensor), files[i]);
  }
  tensors.check_all_found();
}

}  // namespace tpload
