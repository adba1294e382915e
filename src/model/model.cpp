#include "model/model.h"

#include <numeric>
#include <unordered_map>

#include "core/errors.h"
#include "core/lists.h"
#include "core/view.h"
#include "model/sizes.h"

namespace tpload {
namespace {

constexpr int64_t kMostModelEntries = 1'000'000;

/// Makes room for `count` times the items from `first` on. It doubles, to keep growth linear.
template <class Item>
void reserve_repeats(std::vector<Item>& items, std::size_t first, int64_t count) {
  const std::size_t needed = first + (items.size() - first) * count;
  if (needed > items.capacity()) items.reserve(2 * needed);
}

/// An architecture with its sizes: the model's own, or that of one of its parts.
struct Blueprint {
  Architecture architecture;
  Sizes sizes;
  std::string prefix;  ///< The module that it is being added to.
  std::string taken;   ///< Its own module that `prefix` stands for; empty for its root.

  Blueprint(Architecture given, const ModelConfig& config, const std::string& section,
            StoredRows rows)
      : architecture(std::move(given)), sizes(architecture, config, section, std::move(rows)) {}
};

/// Unrolls the architecture's tree into modules and tensors.
class ModelBuilder {
 public:
  ModelBuilder(Model& model, const ModelConfig& config, const StoredRows& rows)
      : model_(model), config_(config), main_(model.architecture, config, "", rows) {}

  void build() {
    for (const auto& [name, part] : main_.architecture.parts) open_part(name, part);
    model_.architecture.ignored = ignored_names(main_);
    add(main_, main_.architecture.root, {});
    resolve_ties();
    if (part_layouts_) model_.architecture.layouts.merge(*part_layouts_);
  }

 private:
  using Node = Architecture::Node;

  struct Place {
    std::string name;
    int parent = -1;
    std::optional<ModelTensor::Expert> expert;
    bool is_extra = false;
  };

  /// A part of an unknown type gets no rules, so its tensors load whole at tp 1.
  void open_part(const std::string& name, const Architecture::Part& part) {
    const SortedJson type = main_.sizes.value(part.model_type);
    auto architecture = type.is_string() ? find_architecture(type) : std::nullopt;
    if (!architecture || !architecture->parts.empty()) return;
    const auto no_rows = [](const std::string&) { return std::optional<int64_t>(); };
    Blueprint& opened =
        parts_.try_emplace(name, std::move(*architecture), config_, part.section, no_rows)
            .first->second;
    main_.sizes.add_part(name, opened.sizes);
    for (const auto& [size, expression] : part.sizes)
      opened.sizes.set(size, main_.sizes.value(expression));
  }

  static std::vector<std::string> ignored_names(Blueprint& from) {
    return transformed(from.architecture.ignored,
                       [&](const std::string& pattern) { return from.sizes.filled(pattern); });
  }

  static void check_entries(int64_t entries) {
    if (entries <= kMostModelEntries) return;
    throw failure("describes over ", kMostModelEntries, " modules and tensors; correct its sizes");
  }

  void add(Blueprint& from, const Node& node, Place place) {
    check_entries(++entries_);
    if (node.shape) return add_tensor(from, node, std::move(place));
    if (!from.sizes.holds(node.condition)) return;
    const int own = static_cast<int>(model_.modules.size());
    const int outer = place.parent < 0 ? -1 : model_.modules[place.parent].optional;
    model_.modules.push_back({place.name, node.class_name, place.parent,
                              node.is_optional || place.is_extra ? own : outer});
    place.parent = own;
    for (const std::string& part : node.parts) add_part(part, place);
    add_children(from, node, place);
  }

  void add_children(Blueprint& from, const Node& node, const Place& inside) {
    for (const Node& child : node.children) {
      if (placeholder_in(child.component).empty()) {
        add(from, child, {dotted(inside.name, child.component), inside.parent, inside.expert});
      } else {
        add_repeats(from, child, inside);
      }
    }
  }

  void add_repeats(Blueprint& from, const Node& node, const Place& inside) {
    const std::string size(placeholder_in(node.component));
    const int64_t regular = from.sizes.count(size, 0);
    const int64_t count = regular + (node.extra.empty() ? 0 : from.sizes.count(node.extra, 0));
    const int64_t entries_before = entries_;
    const std::size_t tensors_before = model_.tensors.size();
    const std::size_t modules_before = model_.modules.size();
    int64_t& index = from.sizes.open_repeat(size);
    for (int64_t i = 0; i < count; ++i) {
      index = i;
      add(from, node,
          {dotted(inside.name, std::to_string(i)), inside.parent,
           node.is_expert ? ModelTensor::Expert{i, count} : inside.expert, i >= regular});
      if (i > 0) continue;
      // The first repeat shows what the others will need.
      check_entries(entries_before + (entries_ - entries_before) * count);
      reserve_repeats(model_.tensors, tensors_before, count);
      reserve_repeats(model_.modules, modules_before, count);
    }
    from.sizes.close_repeat(size);
  }

  void add_part(const std::string& name, const Place& inside) {
    const auto found = parts_.find(name);
    if (found == parts_.end()) return share_layouts({}, "");
    Blueprint& part = found->second;
    part.prefix = inside.name;
    part.taken = main_.architecture.parts.at(name).module;
    within(printable(main_.architecture.parts.at(name).section),
           [&] { add_children(part, taken_node(part), inside); });
    std::ranges::move(ignored_names(part), std::back_inserter(model_.architecture.ignored));
    for (const auto list :
         {&Architecture::keep_fp32, &Architecture::keep_fp32_strict, &Architecture::keep_stored,
          &Architecture::unquantized, &Architecture::no_split}) {
      std::ranges::copy(part.architecture.*list, std::back_inserter(model_.architecture.*list));
    }
    share_layouts(part.taken.empty() ? part.architecture.layouts : LayoutSpecs(), inside.name);
  }

  static const Node& taken_node(const Blueprint& part) {
    const Node& root = part.architecture.root;
    if (part.taken.empty()) return root;
    const auto found = std::ranges::find(root.children, part.taken, &Node::component);
    if (found != root.children.end()) return *found;
    throw refusal("the architecture ", in_quotes(part.architecture.name), " has no module ",
                  in_quotes(part.taken), "; correct the part's 'module'");
  }

  /// Keeps the layouts that every part so far has.
  void share_layouts(const LayoutSpecs& layouts, const std::string& prefix) {
    LayoutSpecs shared;
    for (const auto& [name, layout] : layouts) {
      if (part_layouts_ && !part_layouts_->contains(name)) continue;
      LayoutSpec& joined = shared[name] = layout.under(prefix);
      if (!part_layouts_) continue;
      const LayoutSpec& earlier = part_layouts_->at(name);
      std::ranges::copy(earlier.entries, std::back_inserter(joined.entries));
      joined.vocabulary_multiple =
          std::lcm(joined.vocabulary_multiple, earlier.vocabulary_multiple);
    }
    part_layouts_ = std::move(shared);
  }

  void add_tensor(Blueprint& from, const Node& node, Place place) {
    const bool expected = from.sizes.holds(node.condition);
    if (node.computed && !expected) return;
    ModelTensor& tensor = model_.tensors.emplace_back(shared_shape(from, node));
    tensor.name = std::move(place.name);
    tensor.module = place.parent;
    tensor.expected = expected;
    tensor.computed = node.computed.has_value();
    tensor.computed_dtype = node.computed.value_or(DType::float32);
    tensor.expert = place.expert;
    tensor.stacks_experts = node.stacks_experts;
    if (!node.tied_to.empty() && from.sizes.holds(node.tie_condition)) {
      std::string_view first = node.tied_to;
      if (first.starts_with(from.taken + '.')) first.remove_prefix(from.taken.size() + 1);
      ties_.emplace_back(model_.tensors.size() - 1, dotted(from.prefix, first));
    }
  }

  /// Layers mostly have the same shapes, and sharing their rules lets placement share its boxes.
  ModelTensor shared_shape(Blueprint& from, const Node& node) {
    if (const auto known = shaped_.find(&node); known != shaped_.end()) return known->second;
    const int64_t index_reads = from.sizes.index_reads();
    std::vector<Architecture::AxisSpec> axes = *node.shape;
    if (!node.transpose_condition.empty() && from.sizes.holds(node.transpose_condition))
      std::swap(axes[axes.size() - 2], axes.back());
    ModelTensor tensor = shaped(from, axes);
    if (from.sizes.index_reads() == index_reads) shaped_.emplace(&node, tensor);
    return tensor;
  }

  static ModelTensor shaped(Blueprint& from, const std::vector<Architecture::AxisSpec>& axes) {
    ModelTensor tensor;
    for (const Architecture::AxisSpec& axis : axes) {
      if (!from.architecture.splits.contains(axis.front())) {
        tensor.shape.push_back(from.sizes.count(axis.front(), 0));
        continue;
      }
      SplitRule rule{tensor.shape.size()};
      int64_t extent = 0;
      for (const std::string& name : axis) {
        // Which sections an axis has may depend on the config. An axis needs one.
        const bool may_be_absent = !rule.sections.empty() || &name != &axis.back();
        if (may_be_absent && from.sizes.count(from.architecture.splits.at(name).unit, 0) == 0)
          continue;
        extent = checked_add(extent, rule.sections.emplace_back(split(from, name)).extent());
      }
      tensor.shape.push_back(extent);
      tensor.split = std::make_shared<SplitRule>(std::move(rule));
    }
    checked_bytes(tensor.shape, DType::float64);
    return tensor;
  }

  static Split split(Blueprint& from, const std::string& name) {
    const Architecture::SplitSpec& spec = from.architecture.splits.at(name);
    Split split{name, spec.kind, from.sizes.count(spec.count, 1), from.sizes.count(spec.unit, 1),
                from.sizes.count(spec.groups, 1)};
    checked_multiply(split.count, split.unit);
    if (split.count % split.groups != 0) {
      throw failure("its ", split.count, " heads do not divide among ", split.groups,
                    " KV heads; correct the config");
    }
    return split;
  }

  void resolve_ties() {
    for (const auto& [member, name] : ties_) {
      ModelTensor& tensor = model_.tensors[member];
      const auto first = std::ranges::find(model_.tensors, name, &ModelTensor::name);
      if (first - model_.tensors.begin() >= static_cast<std::ptrdiff_t>(member) ||
          first->shape != tensor.shape || first->tied_to >= 0) {
        throw refusal("the architecture ties ", in_quotes(tensor.name), " to ", in_quotes(name),
                      ", which must be an earlier, untied tensor of the same shape");
      }
      tensor.tied_to = static_cast<int>(first - model_.tensors.begin());
    }
  }

  Model& model_;
  const ModelConfig& config_;
  Blueprint main_;
  std::map<std::string, Blueprint> parts_;
  std::optional<LayoutSpecs> part_layouts_;
  int64_t entries_ = 0;
  std::unordered_map<const Node*, ModelTensor> shaped_;
  std::vector<std::pair<std::size_t, std::string>> ties_;
};

}  // namespace

Model build_model(Architecture architecture, const ModelConfig& config, const StoredRows& rows) {
  Model model{std::move(architecture)};
  within(printable(config.path().empty() ? model.architecture.name : config.path()),
         [&] { ModelBuilder(model, config, rows).build(); });
  return model;
}

}  // namespace tpload
