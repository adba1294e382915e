#include "checkpoint/layout_sources.h"

#include <unordered_map>

#include "checkpoint/quantization.h"
#include "core/errors.h"

namespace tpload {
namespace {

/// Gives the model's tensors a layout's names.
class Renamer {
 public:
  explicit Renamer(const LayoutSpec& spec) : spec_(spec) {
    for (const LayoutSpec::Entry& entry : spec.entries) {
      for (std::size_t position = 0; position < entry.sources.size(); ++position)
        candidates_.push_back({&entry, position});
    }
    std::ranges::stable_sort(candidates_, {}, [](const Candidate& candidate) {
      return candidate.pattern().components().size();
    });
    std::ranges::reverse(candidates_);
  }

  LayoutSources rename(const ModelTensor& tensor, int source) const {
    // A companion goes wherever its weight does.
    const auto companion = tensor.companion ? split_companion_name(tensor.name) : std::nullopt;
    LayoutSources found = by_entry(companion ? companion->weight : tensor.name, source);
    if (companion) found.name = companion->beside(found.name);
    if (spec_.leaves.empty()) return found;
    const std::size_t leaf = found.name.rfind('.') + 1;
    if (const auto own = spec_.leaves.find(found.name.substr(leaf)); own != spec_.leaves.end())
      found.name.replace(leaf, std::string::npos, own->second);
    return found;
  }

 private:
  struct Candidate {
    const LayoutSpec::Entry* entry;
    std::size_t position;

    const NamePattern& pattern() const { return entry->sources[position]; }
  };

  LayoutSources by_entry(const std::string& name, int source) const {
    for (const Candidate& candidate : candidates_) {
      auto match = candidate.pattern().match_start(name);
      if (!match) continue;
      const NamePattern& own = candidate.entry->name;
      std::string renamed = dotted(own.fill(match->numbers), match->rest);
      for (const std::string& component : own.components())
        match->numbers.erase(placeholder_in(component));
      const bool stacked = !match->numbers.empty();
      const int64_t layer = stacked ? parse_integer(match->numbers.begin()->second).value() : 0;
      return {std::move(renamed), candidate.entry, stacked, {{source, candidate.position, layer}}};
    }
    return {name, nullptr, false, {{source}}};
  }

  const LayoutSpec& spec_;
  std::vector<Candidate> candidates_;  ///< The longest first, and of equal ones the later.
};

}  // namespace

std::vector<LayoutSources> gather_sources(const Model& model, const LayoutSpec& spec) {
  const Renamer renamer(spec);
  const bool renames = !spec.entries.empty() || !spec.leaves.empty();
  std::vector<LayoutSources> all;
  all.reserve(model.tensors.size());  // The keys below point into it.
  std::unordered_map<std::string_view, std::size_t> index_of;
  for (int source = 0; source < std::ssize(model.tensors); ++source) {
    const LayoutSources& found = all.emplace_back(renamer.rename(model.tensors[source], source));
    if (!renames) continue;
    const auto [index, is_new] = index_of.try_emplace(found.name, all.size() - 1);
    if (is_new) continue;
    LayoutSources& earlier = all[index->second];
    if (earlier.entry != found.entry || found.entry == nullptr) {
      throw refusal("a layout has two tensors named ", in_quotes(found.name),
                    "; correct the architecture file");
    }
    earlier.members.push_back(found.members.front());
    all.pop_back();
  }
  for (LayoutSources& sources : all) {
    std::ranges::sort(sources.members, {}, [](const LayoutSources::Member& member) {
      return std::pair(member.layer, member.position);
    });
  }
  return all;
}

}  // namespace tpload
