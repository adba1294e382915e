#include "checkpoint/layout.h"

#include <span>
#include <unordered_map>
#include <utility>

#include "checkpoint/quantization.h"
#include "core/errors.h"

namespace tpload {
namespace {

/// The model's tensors that one tensor of a layout is made of.
struct LayoutSources {
  struct Member {
    int source = 0;            ///< An index into the model's tensors.
    std::size_t position = 0;  ///< In its entry's sources.
    int64_t layer = 0;         ///< On the new axis of a stack.
  };

  std::string name;
  const LayoutSpec::Entry* entry = nullptr;  ///< Null if the layout does not mention it.
  bool stacked = false;
  std::vector<Member> members;  ///< By layer, then by position.
};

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

/// Groups the model's tensors by the names that `spec` gives them, in the order of first sources.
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

class LayoutBuilder {
 public:
  LayoutBuilder(const Model& model, const LayoutSpec& spec, bool ordered_groups)
      : model_(model), spec_(spec), ordered_groups_(ordered_groups) {}

  LayoutTensor build(LayoutSources sources) {
    const int first_source = sources.members.front().source;
    const ModelTensor& first = model_.tensors[first_source];
    LayoutTensor tensor{first};
    tensor.described.name = std::move(sources.name);
    if (sources.entry == nullptr) {
      tensor.parts.push_back(
          {first_source, Box::whole(first.shape), Dims::zeros(first.shape.size())});
      if (first.split && spec_.vocabulary_multiple > 1)
        tensor.described.split = shared({first.split.get()}, nullptr, *first.split);
      return tensor;
    }
    tensor.stacked = sources.stacked;
    tensor.transposed = sources.entry->transposed && first.shape.size() >= 2;
    tensor.obstacle = obstacle(sources);
    tensor.one_for_all = tensor.obstacle.empty() && shares_group_indexes(sources);
    if (tensor.obstacle.empty() && !tensor.one_for_all && !first.shape.empty()) {
      join_members(sources, tensor);
    } else {
      list_members(sources, tensor);
    }
    ModelTensor& described = tensor.described;
    if (tensor.stacked)
      described.stacks_experts = std::exchange(described.expert, std::nullopt).has_value();
    if (sources.entry->rotary) plan_rotary(first, tensor);
    return tensor;
  }

 private:
  using Member = LayoutSources::Member;

  /// A stretch of a source along the joining axis.
  struct Stretch {
    int source;
    Range range;
  };

  const ModelTensor& first_of(const LayoutSources& sources) const {
    return model_.tensors[sources.members.front().source];
  }

  static int64_t layers_of(const LayoutSources& sources) {
    return sources.members.back().layer + 1;
  }

  bool shares_group_indexes(const LayoutSources& sources) const {
    const ModelTensor& first = first_of(sources);
    return first.companion && first.name.ends_with(".g_idx") && !first.split && ordered_groups_ &&
           !sources.stacked && sources.members.size() > 1;
  }

  /// What the sources alone show to be impossible; empty if nothing.
  std::string obstacle(const LayoutSources& sources) const {
    const ModelTensor& first = first_of(sources);
    const std::vector<Member>& members = sources.members;
    const std::size_t per_layer = sources.entry->sources.size();
    if (members.size() != layers_of(sources) * per_layer) return "only some of its parts exist";
    for (std::size_t i = per_layer; i < members.size(); ++i) {
      if (model_.tensors[members[i].source].shape !=
          model_.tensors[members[i % per_layer].source].shape) {
        return "the tensors to stack differ in shape";
      }
    }
    if (sources.entry->transposed && first.stacks_experts && first.shape.size() == 2)
      return "its axis of experts cannot be transposed";
    if (!first.companion) return "";
    if (sources.entry->transposed) return "a quantised weight cannot be transposed";
    if (per_layer == 1 || first.split || shares_group_indexes(sources)) return "";
    for (const Member& member : members) {
      const auto& companion = model_.tensors[member.source].companion;
      if (!companion || companion->output_axis < 0)
        return "its parts' own scales or group indexes cannot be merged";
      if (!companion->fills_blocks && member.position + 1 < per_layer)
        return "its parts would meet inside a quantisation block";
    }
    return "";
  }

  /// For scalars, and for sources that are not joined: each one is a whole layer.
  void list_members(const LayoutSources& sources, LayoutTensor& tensor) const {
    const Dims& shape = first_of(sources).shape;
    for (const Member& member : sources.members) {
      tensor.parts.push_back({member.source, Box::whole(shape),
                              tensor.oriented(Dims::zeros(shape.size()), member.layer)});
    }
    tensor.described.shape = tensor.oriented(shape, layers_of(sources));
    if (const auto& split = first_of(sources).split)
      tensor.described.split = std::make_shared<SplitRule>(reoriented(*split, tensor));
  }

  void join_members(const LayoutSources& sources, LayoutTensor& tensor) {
    const ModelTensor& first = first_of(sources);
    const std::size_t per_layer = sources.entry->sources.size();
    const int unsplit_axis = first.companion ? std::max(first.companion->output_axis, 0) : 0;
    SplitRule rule{first.split ? first.split->axis : unsplit_axis};
    const Dims origin = Dims::zeros(first.shape.size());
    int64_t end = 0;
    tensor.parts.reserve(sources.members.size());
    for (std::size_t i = 0; i < sources.members.size(); i += per_layer) {
      const std::span<const Member> layer(&sources.members[i], per_layer);
      end = 0;
      for (const auto& [source, range] :
           stretches(layer, sources.entry->interleaved, rule, tensor)) {
        tensor.parts.push_back({source,
                                Box::whole(model_.tensors[source].shape).with(rule.axis, range),
                                tensor.oriented(origin.with(rule.axis, end), layer.front().layer)});
        end += range.size();
      }
    }
    tensor.described.shape = tensor.oriented(first.shape.with(rule.axis, end), layers_of(sources));
    if (!first.split) return;
    std::vector<const SplitRule*> key(per_layer);
    for (std::size_t i = 0; i < per_layer; ++i)
      key[i] = model_.tensors[sources.members[i].source].split.get();
    tensor.described.split =
        shared(std::move(key), sources.entry, reoriented(std::move(rule), tensor));
  }

  /// A rule on a source's axes, moved to those of `tensor`, whose shape is set.
  static SplitRule reoriented(SplitRule rule, const LayoutTensor& tensor) {
    const int source_axes = tensor.described.shape.size() - (tensor.stacked ? 1 : 0);
    const Dims marks = tensor.oriented(Dims::zeros(source_axes).with(rule.axis, 1), 0);
    rule.axis = static_cast<int>(std::ranges::find(marks, 1) - marks.begin());
    return rule;
  }

  /// The members' stretches in the layout's order. It also sets the sections of the result.
  std::vector<Stretch> stretches(std::span<const Member> members, bool interleaved, SplitRule& rule,
                                 LayoutTensor& tensor) const {
    const ModelTensor& first = model_.tensors[members.front().source];
    const int axis = rule.axis;
    std::vector<Stretch> all;
    rule.sections.clear();
    for (const Member& member : members) {
      const ModelTensor& source = model_.tensors[member.source];
      if (source.shape.size() != first.shape.size() ||
          source.shape.with(axis, 0) != first.shape.with(axis, 0) ||
          (source.split ? source.split->axis : -1) != (first.split ? axis : -1)) {
        throw refusal("a layout joins ", in_quotes(first.name), " and ", in_quotes(source.name),
                      ", whose shapes or splits do not match; correct the architecture file");
      }
      if (!source.split) all.push_back({member.source, {0, source.shape[axis]}});
      int64_t start = 0;
      for (const Split& section :
           source.split ? std::span(source.split->sections) : std::span<const Split>()) {
        all.push_back({member.source, {start, start + section.extent()}});
        start += section.extent();
        rule.sections.push_back(section);
        const int64_t run = interleaved ? section.rows() / section.dealt_count() : section.rows();
        if (run % section.block != 0 && (members.size() > 1 || interleaved)) {
          tensor.obstacle =
              cat("its parts would meet inside a quantisation block of ", section.block);
        }
      }
    }
    if (interleaved && !first.split) tensor.obstacle = "its parts have no groups to interleave";
    return interleaved && tensor.obstacle.empty() ? interleave(all, rule, tensor) : all;
  }

  static std::vector<Stretch> interleave(const std::vector<Stretch>& whole, SplitRule& rule,
                                         const LayoutTensor& tensor) {
    const Split& first = rule.sections.front();
    Split groups{.name = "KV groups",
                 .count = first.dealt_count(),
                 .unit = 0,
                 .block = first.block,
                 .bundle = first.bundle,
                 .packing = first.packing};
    for (const Split& section : rule.sections) {
      if (section.dealt_count() != groups.count) {
        throw refusal(
            "a layout interleaves ", in_quotes(tensor.described.name),
            " from parts with different numbers of groups; correct the architecture file");
      }
      groups.unit += section.rows() / groups.count;
    }
    rule.sections = {groups};
    std::vector<Stretch> all;
    for (int64_t group = 0; group < groups.count; ++group) {
      for (const auto& [source, range] : whole) {
        const Range own = dealt(range.size(), groups.count, group);
        all.push_back({source, {range.begin + own.begin, range.begin + own.end}});
      }
    }
    return all;
  }

  static void plan_rotary(const ModelTensor& source, LayoutTensor& tensor) {
    if (!source.split) {
      // A companion without rows, such as a per-tensor scale, has nothing to reorder.
      if (!source.companion) tensor.obstacle = "it has no heads to put in the rotary order";
      return;
    }
    const SplitRule& rule = *source.split;
    const Split& heads = rule.sections.front();
    if (rule.axis != 0 || tensor.stacked || heads.packing.elements > 1) {
      tensor.obstacle = "the rotary order would change inside packed words";
    } else if (heads.unit % 2 != 0 || rule.sections.size() > 1) {
      tensor.obstacle = "its heads have no rotary order";
    } else if (heads.packing.rows == 1) {
      tensor.rotary_rows = heads.unit;
    } else if (heads.packing.rows % heads.unit != 0) {
      tensor.obstacle =
          cat("the rotary order would move rows between scale blocks of ", heads.packing.rows);
    }
  }

  /// Every layer gets the same rule object, which lets placement share its boxes.
  std::shared_ptr<const SplitRule> shared(std::vector<const SplitRule*> sources,
                                          const LayoutSpec::Entry* entry, SplitRule rule) {
    auto& known = rules_[{entry, std::move(sources)}];
    for (Split& section : rule.sections) section.pad_to = spec_.vocabulary_multiple;
    if (!known) known = std::make_shared<SplitRule>(std::move(rule));
    return known;
  }

  const Model& model_;
  const LayoutSpec& spec_;
  bool ordered_groups_;
  std::map<std::pair<const LayoutSpec::Entry*, std::vector<const SplitRule*>>,
           std::shared_ptr<const SplitRule>>
      rules_;
};

const LayoutSpec& find_layout(const Model& model, const std::string& name) {
  static const LayoutSpec unchanged;
  const LayoutSpecs& layouts = model.architecture.layouts;
  if (name == "hf") return unchanged;
  if (const auto found = layouts.find(name); found != layouts.end()) return found->second;
  std::vector<std::string> names{"native", "hf"};
  for (const auto& entry : layouts) names.push_back(printable(entry.first));
  throw refusal("the architecture ", in_quotes(model.architecture.name), " has no layout ",
                in_quotes(name), "; --layout may be ", join(names));
}

}  // namespace

Layout build_layout(const Model& model, const std::string& name, bool ordered_groups) {
  const LayoutSpec& spec = find_layout(model, name);
  std::vector<LayoutSources> all = gather_sources(model, spec);
  Layout layout{name, {}, std::vector<int>(model.tensors.size())};
  layout.tensors.reserve(all.size());
  LayoutBuilder builder(model, spec, ordered_groups);
  for (LayoutSources& sources : all) {
    for (const LayoutSources::Member& member : sources.members)
      layout.owner[member.source] = static_cast<int>(layout.tensors.size());
    int& tied_to = layout.tensors.emplace_back(builder.build(std::move(sources))).described.tied_to;
    if (tied_to >= 0) tied_to = layout.owner[tied_to];
  }
  return layout;
}

}  // namespace tpload
