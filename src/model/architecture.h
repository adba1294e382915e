#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "model/layout_spec.h"
#include "model/split.h"

namespace tpload {

/// An architecture file, checked but not yet applied to a config. docs/adding-a-model.md specifies
/// the keys. Every size and condition here is an expression.
struct Architecture {
  struct SplitSpec {
    Split::Kind kind = Split::Kind::rows;
    std::string count;
    std::string unit;
    std::string groups;
  };

  /// Another architecture inside this one, such as a vision tower.
  struct Part {
    std::string model_type;
    std::string section;                       ///< The config's key that holds the part's config.
    std::map<std::string, std::string> sizes;  ///< These replace the part's own.
    std::string module;  ///< If given, only what this top module of the part holds is taken.
  };

  /// One size, or one or more names of splits.
  using AxisSpec = std::vector<std::string>;

  /// A module, or a tensor if it has a shape.
  struct Node {
    std::string component;  ///< "{layers}" repeats the node that many times.
    std::string class_name;
    std::string condition;
    std::optional<std::vector<AxisSpec>> shape;
    std::string tied_to;
    std::string tie_condition;
    std::string transpose_condition;  ///< Whether the shape's last two axes change places.
    std::optional<DType> computed;
    bool is_expert = false;  ///< Each repeat of the node is one expert.
    bool stacks_experts = false;
    bool is_optional = false;
    std::string extra;               ///< So many optional repeats follow the others.
    std::vector<std::string> parts;  ///< Their modules come before `children`.
    std::vector<Node> children;
  };

  std::string name;
  std::string users_text;  ///< The file, unless it is built in: saved folders keep it.
  std::vector<std::string> model_types;
  bool is_complete = false;  ///< Whether it knows every checkpoint of those types.
  std::string base_prefix;
  std::map<std::string, std::string> defaults;  ///< JSON texts, for keys that a config lacks.
  std::map<std::string, std::string> sizes;
  std::map<std::string, SplitSpec> splits;
  std::map<std::string, Part> parts;
  Node root;
  std::vector<std::string> ignored;
  std::vector<std::string> keep_fp32;
  std::vector<std::string> keep_fp32_strict;
  std::vector<std::string> keep_stored;
  std::vector<std::string> unquantized;  ///< Matrices that published FP8 checkpoints leave wide.
  std::vector<std::string> no_split;     ///< Classes of the modules that stay on one device.
  LayoutSpecs layouts;

  /// Whether a checkpoint that differs from it is at fault. The user answers for a chosen one.
  bool has_last_word() const { return is_complete || !users_text.empty(); }

  /// Whether it describes this tensor, with a first axis that is not split.
  bool has_whole_rows(std::string_view tensor) const;
};

/// Errors name the key.
Architecture parse_architecture(const std::string& name, std::string_view text);

/// The built-in architecture for a config's `model_type`.
std::optional<Architecture> find_architecture(const std::string& model_type);

}  // namespace tpload
