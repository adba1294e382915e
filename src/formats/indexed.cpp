#include <map>
#include <unordered_map>

#include "core/errors.h"
#include "core/json.h"
#include "formats/readers.h"
#include "formats/series.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

using PathsByName = std::map<std::string, std::string, decltype(&natural_less)>;

/// An index that was edited by hand may leave out a whole file of those that it numbers.
void add_omitted_parts(Storage& storage, const std::string& folder, PathsByName& path_of) {
  for (const Series& parts : find_series(storage.look(folder).files, kIndexedParts)) {
    const auto listed = [&](const std::string& name) { return path_of.contains(name); };
    if (std::ranges::none_of(parts.names, listed)) continue;
    for (const std::string& name : parts.names) path_of.emplace(name, path_join(folder, name));
  }
}

}  // namespace

void read_indexed(Storage& storage, const std::string& index_name, Catalog& catalog) {
  const std::string index_path = path_join(catalog.folder, index_name);
  const std::string text = storage.read_text(index_path);
  std::unordered_map<std::string, std::string> file_of;
  PathsByName path_of(natural_less);
  within(printable(index_path), [&] {
    const SortedJson json = parse_json(text);
    const JsonField root(json);
    for (const auto& [tensor, field] : root.at("weight_map").members()) {
      const std::string& file = file_of[tensor] = field.text();
      if (!path_of.contains(file)) path_of[file] = path_inside(catalog.folder, file);
    }
  });
  add_omitted_parts(storage, catalog.folder, path_of);

  std::vector<std::string> paths;
  paths.reserve(path_of.size());
  for (const auto& [file, path] : path_of) paths.push_back(path);
  auto contents = read_weight_files(storage, paths, catalog);
  std::vector<StoredTensor>& tensors = catalog.shards.emplace_back();
  std::unordered_map<std::string, const std::string*> found_in;
  auto next = contents.begin();
  for (const auto& [file, path] : path_of) {
    for (StoredTensor& tensor : *next++) {
      // The index settles which copy counts. A tensor that it omits still loads, as in
      // transformers.
      const auto listed = file_of.find(tensor.name);
      if (listed != file_of.end() && listed->second != file) {
        catalog.skipped.push_back(cat(tensor.name, " in ", file));
        continue;
      }
      if (const auto [first, fresh] = found_in.emplace(tensor.name, &path); !fresh) {
        throw failure("tensor ", in_quotes(tensor.name), " is in both ", printable(*first->second),
                      " and ", printable(path), "; name the right one in ", printable(index_name));
      }
      tensors.push_back(std::move(tensor));
    }
  }
  std::map<std::string, std::string> lost;
  for (const auto& [tensor, file] : file_of) {
    if (!found_in.contains(tensor)) lost.emplace(tensor, file);
  }
  if (!lost.empty()) {
    const auto& [tensor, file] = *lost.begin();
    throw failure(printable(path_of.at(file)), ": lacks tensor ", in_quotes(tensor), ", which ",
                  printable(index_name), " puts there; they come from different revisions, so ",
                  "download both again");
  }
}

}  // namespace tpload
