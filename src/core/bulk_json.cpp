#include "core/bulk_json.h"

#include <algorithm>

#include "core/errors.h"

namespace tpload {

void read_bulk_json(std::string text, std::string_view remedy,
                    const std::function<void(std::string_view, BulkValue)>& visit) {
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  const std::size_t size = std::min(text.find('\0'), text.size());  // A writer may pad with zeros.
  text.resize(size + simdjson::SIMDJSON_PADDING);
  simdjson::ondemand::parser parser;
  simdjson::ondemand::document document;
  if (const simdjson::error_code code =
          parser.iterate(text.data(), size, text.size()).get(document)) {
    if (code == simdjson::MEMALLOC) throw std::bad_alloc();
    throw failure("not valid JSON: ", simdjson::error_message(code), "; ", remedy);
  }
  const char* stop = text.data() + size;
  try {
    if (document.type() != BulkType::object) throw failure("not a JSON object; ", remedy);
    for_each_member(document.get_object(), visit);
    if (document.current_location().get(stop) == simdjson::OUT_OF_BOUNDS) return;
  } catch (const simdjson::simdjson_error& error) {
    // A missing last brace is noticed at the first one.
    const bool cut_short = error.error() == simdjson::INCOMPLETE_ARRAY_OR_OBJECT;
    if (!cut_short && !document.current_location().error()) stop = document.current_location();
  }
  const std::string_view before(text.c_str(), stop);
  throw failure("not valid JSON at line ", std::ranges::count(before, '\n') + 1, ", column ",
                before.size() - before.rfind('\n'), "; ", remedy);
}

void skip_value(BulkValue value) {
  const BulkType type = value.type();
  if (type == BulkType::object) {
    for_each_member(value, [](std::string_view, BulkValue member) { skip_value(member); });
  } else if (type == BulkType::array) {
    for (const BulkValue item : value.get_array()) skip_value(item);
  } else if (type == BulkType::string) {
    value.get_string().value();
  } else if (type == BulkType::number) {
    value.get_double().value();
  } else if (type != BulkType::null || !value.is_null()) {
    value.get_bool().value();
  }
}

}  // namespace tpload
