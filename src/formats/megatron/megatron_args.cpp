#include "formats/megatron/megatron_args.h"

#include "core/json.h"
#include "core/lists.h"
#include "formats/limits.h"

namespace tpload {
namespace {

/// Megatron's command-line arguments. Each release has its own, so any may be absent or None.
class MegatronArgs {
 public:
  explicit MegatronArgs(const PyValue* args) : args_(args) {}

  const PyValue* find(std::string_view key) const {
    const PyValue* value = args_ == nullptr ? nullptr : args_->find(key);
    return value == nullptr || value->kind == PyValue::Kind::none ? nullptr : value;
  }

  int64_t count(std::string_view key, int64_t otherwise = 0) const {
    const PyValue* value = find(key);
    if (value == nullptr) return otherwise;
    return within(cat("args.", key), [&] { return value->count(); });
  }

  bool flag(std::string_view key, bool otherwise = false) const {
    const PyValue* value = find(key);
    return value == nullptr ? otherwise
                            : value->kind != PyValue::Kind::integer || value->number != 0;
  }

  double real(std::string_view key, double otherwise) const {
    const PyValue* value = find(key);
    return value == nullptr ? otherwise : value->real().value_or(otherwise);
  }

 private:
  const PyValue* args_;
};

/// An object stands as the name of its class.
SortedJson scalar_as_json(const PyValue& value) {
  constexpr std::size_t kLongestText = 64;
  if (value.kind == PyValue::Kind::none) return {};
  if (value.kind == PyValue::Kind::integer) return value.number;
  if (const auto real = value.real()) return *real;
  if (value.kind == PyValue::Kind::text) return printable(value.text.substr(0, kLongestText));
  if (const auto dtype = dtype_from_name(value.text)) return info(*dtype).name;
  return cat('<', printable(value.callee().substr(0, kLongestText)), '>');
}

/// A list that matters has an item for each layer; one of data files may have far more.
SortedJson arg_as_json(const PyValue& value) {
  constexpr std::size_t kLongestList = 512;
  if (value.kind != PyValue::Kind::sequence || value.items.size() > kLongestList)
    return scalar_as_json(value);
  return transformed(value.items, [](const PyValue* item) { return scalar_as_json(*item); });
}

std::string args_as_json(const PyValue* args) {
  // A pickle can repeat one long value at no cost of its own. Real args take about 30 KiB.
  constexpr int64_t kMostBytes = kMiB;
  const PyValue* attributes = args == nullptr || args->is_mapping() ? args : args->state;
  if (attributes == nullptr) return "";
  SortedJson object;
  int64_t bytes = 0;
  attributes->each_member([&](const PyValue& key, const PyValue& value) {
    if (key.kind != PyValue::Kind::text || value.kind == PyValue::Kind::none) return;
    const SortedJson& added = object[printable(key.text)] = arg_as_json(value);
    bytes += std::ssize(key.text) + std::ssize(added.dump());
    if (bytes > kMostBytes) throw over_limit(kMostBytes, "bytes of args");
  });
  return object.empty() ? "" : object.dump();
}

}  // namespace

Error old_megatron_version() {
  return failure("has a checkpoint_version below 2.0, which orders Q, K and V otherwise; load and ",
                 "save it once with a newer Megatron");
}

Error different_saves(const Catalog& catalog, int file) {
  return failure(printable(catalog.files[file].path), " and ", printable(catalog.files[0].path),
                 " differ in their iteration or their args; they come from different saves, ",
                 "so copy the whole folder again");
}

MegatronRun read_megatron_run(const PyValue& saved) {
  const MegatronArgs top(&saved);
  if (top.real("checkpoint_version", 2) < 2) throw old_megatron_version();
  const MegatronArgs args(saved.find("args"));
  const PyValue* iteration = top.find("iteration");
  return {.iteration = iteration == nullptr ? 0 : iteration->number,
          .tp = args.count("tensor_model_parallel_size", args.count("model_parallel_size")),
          .stages = args.count("pipeline_model_parallel_size"),
          .expert_ranks = args.count("expert_model_parallel_size"),
          .expert_tp = args.count("expert_tensor_parallel_size"),
          .layers = args.count("num_layers"),
          .experts = args.count("num_experts"),
          .tied = !args.flag("untie_embeddings_and_output_weights", true),
          .versioned = top.find("checkpoint_version") != nullptr,
          .args = args_as_json(saved.find("args"))};
}

}  // namespace tpload
