#pragma once

#include <nlohmann/json.hpp>

#include <initializer_list>
#include <string>
#include <string_view>

#include "core/box.h"

namespace tpload {

/// Keeps the order of keys, at a linear cost for each one: not for objects with a key per tensor.
using Json = nlohmann::ordered_json;

/// For objects with a key per tensor.
using SortedJson = nlohmann::json;

/// `text` as UTF-8 that is within the limits. If that takes a conversion, the result is put
/// in `converted`, which may be the string that `text` views.
std::string_view plain_json(std::string_view text, bool non_finite_is_null, std::string& converted);

/// Reads JSON as tools write it: with a byte-order mark, as UTF-16, or with Python's NaN and
/// Infinity, which become null. A syntax error gives the line and the column.
SortedJson parse_json(std::string_view text);

/// For a file written by hand: it keeps the order, and refuses NaN and a key given twice.
Json parse_ordered_json(std::string_view text);

/// Replaces bytes that are not UTF-8, which a file name may hold.
std::string dump_json(const Json& json, int indent = 2);

Json to_json(const Dims& dims);

/// Appends to an object without the search for an equal key.
void append_member(Json& object, std::string key, Json value);

/// Typed access to a JSON value. Errors give the path of the key and what was expected.
template <class Value>
class JsonField {
 public:
  explicit JsonField(const Value& value, std::string path = "")
      : value_(&value), path_(std::move(path)) {}

  const Value& raw() const { return *value_; }

  /// A member that must be there.
  JsonField at(std::string_view key) const;

  /// Empty if the member is absent or null.
  std::optional<JsonField> find(std::string_view key) const;

  std::vector<std::pair<std::string, JsonField>> members() const;
  std::vector<JsonField> items() const;

  std::string text() const;
  std::vector<std::string> texts() const;
  bool flag() const;

  /// A whole number, 0 or more.
  int64_t count() const;
  Dims dims() const;

  /// Refuses any other member, so that a misspelt key cannot pass unnoticed.
  void allow_only(std::initializer_list<std::string_view> keys) const;

  [[noreturn]] void reject(std::string_view reason) const;

 private:
  void expect(bool holds, std::string_view what) const;
  JsonField member(std::string_view key, const Value& value) const;

  const Value* value_;
  std::string path_;
};

extern template class JsonField<Json>;
extern template class JsonField<SortedJson>;

}  // namespace tpload
