#include "formats/read_back.h"

#include "core/json_text.h"
#include "formats/hugging_face/weight_index.h"
#include "formats/saved/manifest.h"

namespace tpload {
namespace {

constexpr const char* kUnreadable = "would not load again";

void require_readable_length(std::string_view json) {
  if (std::ssize(json) <= kLongestJson) return;
  throw over_limit(kLongestJson / kMiB, "MiB of JSON", "write fewer tensors, or another format");
}

}  // namespace

void read_back_safetensors_header(std::string_view header) {
  within(kUnreadable, [&] { require_readable_length(header); });
}

void read_back_weight_index(std::string_view text) {
  within(kUnreadable, [&] {
    require_readable_length(text);
    parse_weight_index(std::string(text));
  });
}

void read_back_manifest(std::string_view text) {
  within(kUnreadable, [&] {
    require_readable_length(text);
    parse_manifest(text);
  });
}

void read_back_pickle(std::string_view bytes, const StorageFinder& find_storage) {
  within(kUnreadable, [&] {
    if (std::ssize(bytes) > Pickle::kLongest) throw overlong_pickle();
    ByteCursor cursor(bytes, "pickle");
    read_state_dict(Pickle(cursor).root(), find_storage);
  });
}

}  // namespace tpload
