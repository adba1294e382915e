#include "formats/weight_index.h"

#include <unordered_map>

#include "core/json_events.h"
#include "formats/limits.h"
#include "formats/weight_files.h"

namespace tpload {
namespace {

constexpr std::size_t kMostIndexedFiles = 50'000;

class IndexReader final : public JsonEvents {
 public:
  WeightIndex read(std::string_view text) {
    read_json(text, *this);
    if (!found_map_) throw failure("lacks the key 'weight_map'; pass the index of the weights");
    return std::move(index_);
  }

  bool start_object(std::size_t /*elements*/) override {
    if (depth_ > 1) scalar({});
    found_map_ |= in_map_;
    return descend(1);
  }

  bool start_array(std::size_t /*elements*/) override { return scalar({}) && descend(1); }
  bool end_object() override { return descend(-1); }
  bool end_array() override { return descend(-1); }

  bool key(std::string& text) override {
    if (depth_ == 1) in_map_ = text == "weight_map";
    if (depth_ == 2 && in_map_) tensor_ = text;
    return true;
  }

  bool string(std::string& file) override {
    if (depth_ != 2 || !in_map_) return scalar({});
    if (index_.tensors.size() == kMostTensors) throw over_limit(kMostTensors, "tensors");
    check_name_length(tensor_);
    index_.tensors.emplace_back(std::move(tensor_), number_of(file));
    return true;
  }

 private:
  bool descend(int levels) {
    depth_ += levels;
    return true;
  }

  bool scalar(const Json& /*value*/) override {
    if (!in_map_) return true;
    throw failure("key ", in_quotes(depth_ == 1 ? "weight_map" : "weight_map/" + tensor_),
                  ": expected ", depth_ == 1 ? "an object" : "a string", "; download it again");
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
  std::string tensor_;
  int depth_ = 0;
  bool in_map_ = false;
  bool found_map_ = false;
};

}  // namespace

WeightIndex parse_weight_index(std::string_view text) { return IndexReader().read(text); }

}  // namespace tpload
