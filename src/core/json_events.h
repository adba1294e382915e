#pragma once

#include "core/json.h"

namespace tpload {

/// Receives a JSON text piece by piece, for documents whose tree would be too large. Every value
/// that is no object and no array goes to `scalar`, unless its own event is overridden.
class JsonEvents : public nlohmann::json_sax<SortedJson> {
 public:
  bool null() override { return scalar(nullptr); }
  bool boolean(bool value) override { return scalar(value); }
  bool number_integer(int64_t value) override { return scalar(value); }
  bool number_unsigned(std::uint64_t value) override { return scalar(value); }
  bool number_float(double value, const std::string& /*text*/) override { return scalar(value); }
  bool string(std::string& text) override { return scalar(std::move(text)); }
  bool binary(binary_t& /*value*/) override { return scalar(nullptr); }
  bool parse_error(std::size_t position, const std::string& token,
                   const nlohmann::json::exception& error) override;

 protected:
  virtual bool scalar(const Json& value) = 0;
};

/// Takes what parse_json() takes.
void read_json(std::string_view text, JsonEvents& events);

}  // namespace tpload
