#pragma once

#include "model/spec_fields.h"

namespace tpload {

/// Reads the tree of modules and tensors in an architecture file.
class ModuleReader {
 public:
  using Node = Architecture::Node;

  explicit ModuleReader(const Architecture& so_far) : so_far_(so_far) {}

  /// The field's JSON must outlive the reader.
  void add_block(const std::string& name, const SpecField& field) {
    blocks_.insert_or_assign(name, field);
  }

  /// Merges the field into what `root` already holds.
  void read(const SpecField& field, Node& root) { read_node(field, root, 0); }

 private:
  void read_node(const SpecField& field, Node& node, int depth);
  void read_attribute(const std::string& key, const SpecField& field, Node& node, int depth);
  void read_child(const std::string& key, const SpecField& field, Node& parent, int depth);
  std::vector<Architecture::AxisSpec> read_shape(const SpecField& field) const;
  void check_node(const SpecField& field, const Node& node) const;

  const Architecture& so_far_;
  std::map<std::string, SpecField> blocks_;
  int nodes_read_ = 0;
};

}  // namespace tpload
