#include "checkpoint/layout.h"

#include <span>
#include <unordered_map>
#include <utility>

#include "checkpoint/quantization.h"
#include "core/errors.h"

namespace tpload {
namespace {

Dims last_two_swapped(Dims dims) {
  std::swap(dims[dims.size() - 1], dims[dims.size() - 2]);
  return dims;
}

Dims with_first(int64_t first, const Dims& rest) {
  Dims dims{first};
  for (const int64_t value : rest) dims.push_back(value);
  return dims;
}

Dims without_first(const Dims& dims) {
  Dims rest;
  for (int axis = 1; axis < dims.size(); ++axis) rest.push_back(dims[axis]);
  return rest;
}

/// A source's shape, origin or strides on the axes of the layout's tensor.
Dims oriented(const LayoutTensor& tensor, const Dims& dims, int64_t on_new_axis) {
  const Dims turned = tensor.transposed ? last_two_swapped(dims) : dims;
  return tensor.stacked ? with_first(on_new_axis, turned) : turned;
}

Dims unoriented(const LayoutTensor& tensor, const Dims& dims) {
  const Dims own = tensor.stacked ? without_first(dims) : dims;
  return tensor.transposed ? last_two_swapped(own) : own;
}

void require_whole_heads(const Piece& piece, const Box& part, int64_t head_rows,
                         int64_t first_head) {
  if (head_rows == 0 ||
      ((part.origin[0] - first_head) % head_rows == 0 && part.shape[0] % head_rows == 0))
    return;
  throw refusal("its stored part ", piece.view.box,
                " ends inside a head, whose rows the layout reorders; ",
                "first reshard it in its own layout");
}

/// `piece` over `box` alone, and with its rows in pairs or in halves as seen from the other order.
Piece cut_and_shuffled(const Piece& piece, const Box& box, int64_t rotary_rows,
                       RowShuffle::Stored order) {
  require_whole_heads(piece, box, piece.shuffle.head_rows, piece.view.box.origin[0]);
  require_whole_heads(piece, box, rotary_rows, 0);
  Piece cut{piece.file, piece.view.narrowed(box), piece.shuffle};
  // The two shuffles undo each other.
  if (rotary_rows > 0) cut.shuffle = piece.shuffle ? RowShuffle() : RowShuffle{order, rotary_rows};
  return cut;
}

void require_rows_first(const LayoutTensor& tensor, const Piece& piece) {
  if (piece.shuffle && (tensor.transposed || tensor.stacked)) {
    throw refusal("its rows are reordered and also moved to another axis; go through --layout hf");
  }
}

/// One source of a layout's tensor.
struct Member {
  int source = 0;
  std::size_t position = 0;  ///< In its entry's sources.
  int64_t layer = 0;         ///< On the new axis of a stack.
};

struct Gathered {
  std::string name;
  const LayoutSpec::Entry* entry = nullptr;
  bool stacked = false;
  std::vector<Member> members;
};

/// The name that a layout gives a tensor, and its place among the sources.
Gathered find_entry(const LayoutSpec& spec, const std::string& name, int source) {
  // A companion goes wherever its weight does.
  const std::optional<CompanionName> companion = split_companion_name(name);
  const std::string& key = companion ? companion->weight : name;
  Gathered found{key, nullptr, false, {{source}}};
  std::size_t longest = 0;
  for (const LayoutSpec::Entry& entry : spec.entries) {
    for (std::size_t position = 0; position < entry.sources.size(); ++position) {
      const NamePattern& pattern = entry.sources[position];
      auto match = pattern.components().size() >= longest ? pattern.match_start(key) : std::nullopt;
      if (!match) continue;
      longest = pattern.components().size();
      found = {dotted(entry.name.fill(match->numbers), match->rest),
               &entry,
               false,
               {{source, position}}};
      for (const std::string& component : entry.name.components())
        match->numbers.erase(std::string(placeholder_in(component)));
      found.stacked = !match->numbers.empty();
      if (found.stacked)
        found.members[0].layer = parse_integer(match->numbers.begin()->second).value();
    }
  }
  if (companion) found.name = companion->beside(found.name);
  const std::size_t leaf = found.name.rfind('.') + 1;
  if (const auto own = spec.leaves.find(found.name.substr(leaf)); own != spec.leaves.end()) {
    found.name.replace(leaf, std::string::npos, own->second);
  }
  return found;
}

class LayoutBuilder {
 public:
  LayoutBuilder(const Model& model, const LayoutSpec& spec, bool ordered_groups)
      : model_(model), spec_(spec), ordered_groups_(ordered_groups) {}

  LayoutTensor build(Gathered gathered) {
    std::ranges::sort(gathered.members, {}, [](const Member& member) {
      return std::pair(member.layer, member.position);
    });
    const ModelTensor& first = model_.tensors[gathered.members.front().source];
    LayoutTensor tensor{first};
    tensor.described.name = std::move(gathered.name);
    tensor.stacked = gathered.stacked;
    if (gathered.entry == nullptr) {
      tensor.parts.push_back(
          {gathered.members[0].source, Box::whole(first.shape), Dims::zeros(first.shape.size())});
      if (first.split && spec_.vocabulary_multiple > 1)
        tensor.described.split = shared({first.split.get()}, nullptr, *first.split);
      return tensor;
    }
    const bool companion = split_companion_name(first.name).has_value();
    tensor.transposed = gathered.entry->transposed && first.shape.size() >= 2;
    if (gathered.entry->transposed && companion)
      tensor.obstacle = "a quantised weight cannot be transposed";
    join_members(gathered, tensor, companion);
    if (gathered.entry->rotary && first.split) plan_rotary(*first.split, tensor);
    return tensor;
  }

 private:
  /// A stretch of a source along the joining axis.
  struct Stretch {
    int source;
    Range range;
  };

  void join_members(const Gathered& gathered, LayoutTensor& tensor, bool companion) {
    const ModelTensor& first = model_.tensors[gathered.members.front().source];
    const std::size_t per_layer = gathered.entry->sources.size();
    const int64_t layers = gathered.members.back().layer + 1;
    if (std::ssize(gathered.members) != layers * static_cast<int64_t>(per_layer)) {
      tensor.obstacle = "only some of its parts exist";
    } else if (per_layer > 1 && companion && !first.split) {
      tensor.one_for_all = first.name.ends_with(".g_idx") && ordered_groups_ && !tensor.stacked;
      if (!tensor.one_for_all)
        tensor.obstacle = "its parts' own scales or group indexes cannot be merged";
    }
    const int axis = first.split ? first.split->axis : 0;
    const bool joins = tensor.obstacle.empty() && !tensor.one_for_all && !first.shape.empty();
    Dims shape = first.shape;
    SplitRule rule{axis};
    std::vector<const SplitRule*> key;
    for (std::size_t i = 0; i < gathered.members.size(); i += joins ? per_layer : 1) {
      const Dims origin = oriented(tensor, Dims::zeros(shape.size()), gathered.members[i].layer);
      if (!joins) {
        tensor.parts.push_back({gathered.members[i].source, Box::whole(first.shape), origin});
        continue;
      }
      const std::span<const Member> members(&gathered.members[i], per_layer);
      key.clear();
      for (const Member& member : members) key.push_back(model_.tensors[member.source].split.get());
      shape[axis] = 0;
      for (const auto& [source, range] :
           stretches(members, gathered.entry->interleaved, axis, rule, tensor)) {
        const Dims at = Dims::zeros(shape.size()).with(axis, shape[axis]);
        tensor.parts.push_back({source, Box::whole(model_.tensors[source].shape).with(axis, range),
                                oriented(tensor, at, gathered.members[i].layer)});
        shape[axis] += range.size();
      }
    }
    ModelTensor& described = tensor.described;
    described.shape = oriented(tensor, shape, layers);
    if (tensor.stacked)
      described.stacks_experts = std::exchange(described.expert, std::nullopt).has_value();
    if (!joins || !first.split) return;
    const Dims marks = oriented(tensor, Dims::zeros(shape.size()).with(axis, 1), 0);
    rule.axis = static_cast<int>(std::ranges::find(marks, 1) - marks.begin());
    described.split = shared(std::move(key), gathered.entry, std::move(rule));
  }

  /// The members' stretches in the layout's order. It also sets the sections of the result.
  std::vector<Stretch> stretches(std::span<const Member> members, bool interleaved, int axis,
                                 SplitRule& rule, LayoutTensor& tensor) const {
    const ModelTensor& first = model_.tensors[members.front().source];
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
    return interleaved && first.split && tensor.obstacle.empty() ? interleave(all, rule, tensor)
                                                                 : all;
  }

  static std::vector<Stretch> interleave(const std::vector<Stretch>& whole, SplitRule& rule,
                                         const LayoutTensor& tensor) {
    Split groups = rule.sections.front();
    groups = {"KV groups",  Split::Kind::rows, groups.dealt_count(), 0, 0, 1,
              groups.block, groups.bundle,     groups.packing};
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

  static void plan_rotary(const SplitRule& rule, LayoutTensor& tensor) {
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

std::optional<Piece> LayoutTensor::from_source(const Part& part, const Piece& piece) const {
  const auto common = intersect(piece.view.box, part.box);
  if (!common) return std::nullopt;
  Piece moved = cut_and_shuffled(piece, *common, rotary_rows, RowShuffle::Stored::in_halves);
  require_rows_first(*this, moved);
  View& view = moved.view;
  view.box = {
      translated(oriented(*this, common->origin, 0), oriented(*this, part.box.origin, 0), part.at),
      oriented(*this, common->shape, 1)};
  view.strides = oriented(*this, view.strides, 0);
  return moved;
}

std::optional<Piece> LayoutTensor::to_source(const Part& part, const Piece& piece) const {
  const auto common = intersect(piece.view.box, {part.at, oriented(*this, part.box.shape, 1)});
  if (!common) return std::nullopt;
  Piece moved = cut_and_shuffled(piece, *common, rotary_rows, RowShuffle::Stored::in_pairs);
  require_rows_first(*this, moved);
  View& view = moved.view;
  view.box = {
      translated(unoriented(*this, common->origin), unoriented(*this, part.at), part.box.origin),
      unoriented(*this, common->shape)};
  view.strides = unoriented(*this, view.strides);
  return moved;
}

Layout build_layout(const Model& model, const std::string& name, bool ordered_groups) {
  const LayoutSpec& spec = find_layout(model, name);
  Layout layout{name};
  std::vector<Gathered> all;
  std::unordered_map<std::string, int> index_of;
  for (int source = 0; source < std::ssize(model.tensors); ++source) {
    Gathered found = find_entry(spec, model.tensors[source].name, source);
    int index = static_cast<int>(all.size());
    if (!spec.entries.empty()) index = index_of.emplace(found.name, index).first->second;
    layout.owner.push_back(index);
    if (index == std::ssize(all)) {
      all.push_back(std::move(found));
    } else if (all[index].entry == found.entry && found.entry != nullptr) {
      all[index].members.push_back(found.members.front());
    } else {
      throw refusal("the layout ", in_quotes(name), " has two tensors named ",
                    in_quotes(found.name), "; correct the architecture file");
    }
  }
  LayoutBuilder builder(model, spec, ordered_groups);
  layout.tensors.reserve(all.size());
  for (Gathered& gathered : all) {
    int& tied_to =
        layout.tensors.emplace_back(builder.build(std::move(gathered))).described.tied_to;
    if (tied_to >= 0) tied_to = layout.owner[tied_to];
  }
  return layout;
}

}  // namespace tpload
