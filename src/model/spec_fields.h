#pragma once

#include "core/json.h"
#include "core/text.h"
#include "model/architecture.h"

// Checks that the sections of an architecture file share. `so_far` is what has been read of it.

namespace tpload {

using SpecField = JsonField<Json>;

template <class Map>
std::vector<std::string> keys_of(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

template <class Map>
void require_key(const Map& map, const char* section, const std::string& name,
                 const SpecField& field) {
  if (map.contains(name)) return;
  field.reject(cat(in_quotes(name), " is not under '", section, "'", suggest(name, keys_of(map))));
}

/// It may name the config's keys.
std::string read_open_expression(const SpecField& field);

/// It may name sizes only, so that a misspelling is caught.
std::string read_expression(const SpecField& field, const Architecture& so_far);

/// A component such as "{layers}" must name a size.
void check_placeholder(std::string_view component, const SpecField& field,
                       const Architecture& so_far);

}  // namespace tpload
