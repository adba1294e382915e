#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "model/names.h"

namespace tpload {

template <class Value>
class JsonField;

/// How another layout's tensors are made of the Hugging Face ones, as an architecture file says.
/// What no entry mentions is the same in both.
struct LayoutSpec {
  /// It maps whole modules, or single tensors. A placeholder that only the sources have is stacked
  /// on a new first axis.
  struct Entry {
    NamePattern name;
    std::vector<NamePattern> sources;  ///< Joined along the output axis.
    bool interleaved = false;          ///< By KV group, rather than end to end.
    bool rotary = false;               ///< Each head's rows are in pairs, rather than in halves.
    bool transposed = false;
  };

  std::vector<Entry> entries;  ///< Where two have the same source, the later one counts.
  int64_t vocabulary_multiple = 1;
  std::map<std::string, std::string> leaves;  ///< Its own last components, by Hugging Face's.

  /// The same for a model that is part of another, with its modules under `prefix`.
  LayoutSpec under(const std::string& prefix) const;
};

using LayoutSpecs = std::map<std::string, LayoutSpec>;

/// Adds an architecture file's "layouts" to those that it inherits.
void read_layouts(const JsonField<nlohmann::ordered_json>& field, LayoutSpecs& layouts);

}  // namespace tpload
