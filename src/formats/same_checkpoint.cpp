#include "formats/same_checkpoint.h"

#include <set>

#include "core/errors.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

Error different_checkpoints(const Entry& one, const std::string& sees, const Entry& other,
                            const std::string& other_sees) {
  return failure("the ranks were given different checkpoints: ", one.seen_by, " sees ", sees,
                 ", and ", other.seen_by, " sees ", other_sees, "; give every rank the same");
}

template <class Names>
std::vector<std::string> held_among(const Entry& folder, const Names& names) {
  std::set<std::string_view> present(folder.files.begin(), folder.files.end());
  present.insert(folder.folders.begin(), folder.folders.end());
  std::vector<std::string> held;
  for (const std::string& name : names) {
    if (present.contains(name)) held.push_back(printable(name));
  }
  return held;
}

}  // namespace

void require_same_kind(const Entry& entry) {
  const auto file = std::ranges::find(entry.parts, Entry::Kind::file, &Entry::kind);
  const auto folder = std::ranges::find(entry.parts, Entry::Kind::folder, &Entry::kind);
  if (file != entry.parts.end() && folder != entry.parts.end())
    throw different_checkpoints(*file, "a file", *folder, "a folder");
}

void require_same_checkpoint(const std::string& path, const Entry& folder, const WeightSet& chosen,
                             const Catalog& catalog) {
  if (folder.parts.empty()) return;
  std::set<std::string> used = names_within(path, catalog.files);
  used.insert(chosen.names.begin(), chosen.names.end());
  const auto shares_in_it = [&](const Entry& part) { return !held_among(part, used).empty(); };
  const auto holder = std::ranges::find_if(folder.parts, shares_in_it);
  if (holder == folder.parts.end()) return;
  for (const Entry& part : folder.parts) {
    if (shares_in_it(part)) continue;
    const std::vector<WeightSet> own = find_weight_sets(part);
    if (own.empty()) continue;
    throw different_checkpoints(*holder, join(held_among(*holder, used), ", ", 2), part,
                                join(held_among(part, own.front().names), ", ", 2));
  }
}

}  // namespace tpload
