#pragma once

#include <simdjson.h>

#include <cstring>
#include <functional>
#include <string>
#include <string_view>

// For the JSON that has an entry per tensor: safetensors headers and indexes. It is read in one
// pass, since a tree of 100,000 entries would cost more than reading their weights.

namespace tpload {

/// It can be read once, and only before the values that follow it.
using BulkValue = simdjson::ondemand::value;
using BulkType = simdjson::ondemand::json_type;

/// Calls `visit` with each member of the object in `text`, which is UTF-8 and has passed
/// check_json_limits(). `visit` must read or skip each value. A syntax error ends with `remedy`.
void read_bulk_json(std::string text, std::string_view remedy,
                    const std::function<void(std::string_view, BulkValue)>& visit);

template <class Visit>
void for_each_member(simdjson::ondemand::object object, const Visit& visit) {
  for (simdjson::ondemand::field member : object) {
    // Unescaping keeps a copy of each key, which nearly doubles the memory of a large text.
    const char* raw = member.key().raw();
    std::string_view key(raw, std::strcspn(raw, "\"\\"));
    if (raw[key.size()] != '"') key = member.unescaped_key();
    visit(key, member.value());
  }
}

/// Checks a value's syntax, which simdjson does only for what is read.
void skip_value(BulkValue value);

}  // namespace tpload
