#pragma once

#include "core/simple_json.h"

namespace tpload {

/// Writes down the events of a JSON text.
class JsonRecorder final : public JsonEvents {
 public:
  bool start_object(std::size_t /*elements*/) override { return note("{"); }
  bool end_object() override { return note("}"); }
  bool start_array(std::size_t /*elements*/) override { return note("["); }
  bool end_array() override { return note("]"); }
  bool key(std::string& text) override { return note("key " + text); }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return !note("error");
  }

  const std::string& record() const { return record_; }

 private:
  bool scalar(const Json& value) override { return note(value.dump()); }

  bool note(const std::string& event) {
    record_ += event + '\n';
    return true;
  }

  std::string record_;
};

/// The short cut must give the general parser's events, or none.
inline bool simple_json_is_faithful(std::string_view text) {
  JsonRecorder simple;
  JsonRecorder general;
  if (read_simple_json(text, simple)) SortedJson::sax_parse(text, &general);
  return simple.record() == general.record();
}

}  // namespace tpload
