#include "formats/hugging_face/weight_index.h"

#include <unordered_map>

#include "core/bulk_json.h"
#include "core/json.h"
#include "formats/limits.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

constexpr std::size_t kMostIndexedFiles = 50'000;
constexpr std::size_t kBytesOfShortLine = 64;

class IndexReader {
 public:
  WeightIndex read(std::string plain) {
    index_.tensors.reserve(std::min(plain.size() / kBytesOfShortLine, kMostTensors));
    bool found_map = false;
    read_bulk_json(
        std::move(plain), "download it again", [&](std::string_view key, BulkValue value) {
          if (key != "weight_map") return skip_value(value);
          if (value.type() != BulkType::object) reject(key, value, "an object");
          for_each_member(value,
                          [&](std::string_view tensor, BulkValue file) { add(tensor, file); });
          found_map = true;
        });
    if (!found_map) throw failure("lacks the key 'weight_map'; pass the index of the weights");
    return std::move(index_);
  }

 private:
  [[noreturn]] static void reject(std::string_view key, BulkValue value, const char* expected) {
    skip_value(value);  // A syntax error says more.
    throw failure("key ", in_quotes(key), ": expected ", expected, "; download it again");
  }

  void add(std::string_view tensor, BulkValue file) {
    if (file.type() != BulkType::string) reject(cat("weight_map/", tensor), file, "a string");
    if (index_.tensors.size() == kMostTensors) throw over_limit(kMostTensors, "tensors");
    check_name_length(tensor);
    index_.tensors.emplace_back(tensor, number_of(std::string(file.get_string().value())));
  }

  std::size_t number_of(const std::string& file) {
    if (const auto known = numbers_.find(file); known != numbers_.end()) return known->second;
    if (numbers_.size() >= kMostIndexedFiles)
      throw over_limit(kMostIndexedFiles, "files", "save the model in larger shards");
    const auto [plain, fresh] = numbers_.try_emplace(name_inside(file), index_.files.size());
    const std::size_t number = plain->second;
    if (fresh) index_.files.push_back(plain->first);
    return numbers_[file] = number;
  }

  WeightIndex index_;
  std::unordered_map<std::string, std::size_t> numbers_;
};

}  // namespace

WeightIndex parse_weight_index(std::string text) {
  plain_json(text, true, text);
  return IndexReader().read(std::move(text));
}

}  // namespace tpload
