#pragma once

#include <set>

#include "core/errors.h"
#include "core/json.h"
#include "model/model.h"

namespace tpload {

/// Evaluates an architecture's expressions for one config.
class Sizes {
 public:
  /// `section` is the key of a nested config; empty for the whole file.
  Sizes(const Architecture& architecture, const ModelConfig& config, std::string section,
        StoredRows rows)
      : architecture_(architecture),
        config_(config),
        section_(std::move(section)),
        rows_(std::move(rows)) {}

  void set(const std::string& size, SortedJson value) { known_[size] = std::move(value); }

  /// Until the repeat is closed, "layers.index" means the number that this returns.
  int64_t& open_repeat(std::string_view size);
  void close_repeat(std::string_view size) { indices_.erase(dotted(size, "index")); }

  /// Makes "text.hidden" mean the size "hidden" of the part "text".
  void add_part(const std::string& name, Sizes& sizes) { parts_[name] = &sizes; }

  /// Grows whenever a result depends on an index, and so holds for one repeat only.
  int64_t index_reads() const { return index_reads_; }

  /// Null if it is not known.
  SortedJson value(const std::string& expression);

  int64_t count(const std::string& expression, int64_t least);

  /// "layers.61" for "layers.{layers}", if that size is 61.
  std::string filled(const std::string& name);

  /// An empty condition holds.
  bool holds(const std::string& condition);

 private:
  SortedJson named(const std::string& name);
  SortedJson configured(const std::string& key) const;
  Error unusable(const std::string& expression, const SortedJson& found,
                 std::string_view need) const;

  const Architecture& architecture_;
  const ModelConfig& config_;
  std::string section_;
  StoredRows rows_;
  std::map<std::string, Sizes*> parts_;
  std::map<std::string, int64_t> indices_;
  std::map<std::string, SortedJson> known_;
  std::set<std::string> being_defined_;
  int64_t index_reads_ = 0;
};

}  // namespace tpload
