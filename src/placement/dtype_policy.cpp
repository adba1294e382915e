#include "placement/dtype_policy.h"

#include <set>

#include "core/errors.h"

namespace tpload {
namespace {

DType castable_named(const std::string& option, const std::string& name) {
  const auto dtype = dtype_from_name(name);
  if (!dtype || !is_castable(*dtype)) {
    throw refusal(option, ": ", in_quotes(name), " is no dtype that weights can be cast to; use ",
                  option == "--dtype" ? "auto, " : "", "fp32, fp16, bf16 or fp64");
  }
  return *dtype;
}

/// Every run of `length` components in the names.
std::vector<std::string> component_runs(const std::vector<std::string_view>& names,
                                        std::size_t length) {
  std::set<std::string> runs;
  for (const std::string_view name : names) {
    const std::vector<std::string> components = split_text(name, '.');
    for (std::size_t i = 0; i + length <= components.size(); ++i) {
      std::string run;
      for (std::size_t j = i; j < i + length; ++j) run = dotted(run, components[j]);
      runs.insert(std::move(run));
    }
  }
  return {runs.begin(), runs.end()};
}

/// The element size of most of the bytes that can be cast.
int64_t usual_width(const Checkpoint& checkpoint) {
  std::map<int64_t, int64_t> bytes{{0, 0}};
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    if (is_castable(tensor.dtype)) bytes[width(tensor.dtype)] += tensor.bytes();
  }
  return std::ranges::max_element(bytes, {}, [](const auto& each) { return each.second; })->first;
}

}  // namespace

DTypePolicy::DTypePolicy(const Checkpoint& checkpoint, const DTypeSettings& settings)
    : checkpoint_(checkpoint),
      model_dtype_(settings.dtype == "auto" ? checkpoint.dtype
                                            : castable_named("--dtype", settings.dtype)),
      keeps_stored_(settings.dtype == "auto" && checkpoint.dtypes_settled),
      quantized_(checkpoint.config.is_quantized()),
      protects_(model_dtype_ == DType::float16 || quantized_),
      protects_strict_(protects_ || model_dtype_ == DType::bfloat16),
      promoted_(settings.promote_trainable) {
  if (settings.dtype == "auto" && model_dtype_)
    widest_narrowed_ = std::max<int64_t>(usual_width(checkpoint), width(*model_dtype_));
  if (checkpoint.model) {
    const Architecture& architecture = checkpoint.model->architecture;
    // A built-in list may name a module that only some configs have.
    const auto require_listed = [&](const char* key, const std::string& module) {
      if (architecture.has_last_word())
        require_match(cat(printable(architecture.name), ": ", key), module);
    };
    const auto protect = [&](const char* key, const std::vector<std::string>& modules,
                             bool active) {
      for (const std::string& module : modules) {
        require_listed(key, module);
        if (active) protected_.push_back(module);
      }
    };
    protect("keep_fp32", architecture.keep_fp32, protects_);
    protect("keep_fp32_strict", architecture.keep_fp32_strict, protects_strict_);
    left_as_stored_ = architecture.keep_stored;
    for (const std::string& module : left_as_stored_) require_listed("keep_stored", module);
  }
  for (const auto& module : settings.keep_fp32)
    overrides_.push_back({"--keep-fp32", module, DType::float32});
  for (const auto& module : settings.keep_stored) overrides_.push_back({"--keep-stored", module});
  for (const auto& [module, dtype] : settings.dtype_of) {
    overrides_.push_back({"--dtype-of", module, castable_named("--dtype-of", dtype)});
  }
  for (const Override& given : overrides_) require_match(given.option, given.module);
  for (const std::string& module : promoted_) require_match("--promote-trainable", module);
}

/// A tensor answers to its own name, to its Hugging Face one, and to those of its ties.
bool DTypePolicy::names(const std::string& module, const LogicalTensor& tensor) const {
  const auto matches = [&](const std::string& name, int rule) {
    return has_components(name, module) ||
           (rule >= 0 && has_components(checkpoint_.model->tensors[rule].name, module));
  };
  return matches(tensor.name, tensor.rule) ||
         std::ranges::any_of(tensor.ties,
                             [&](const auto& tie) { return matches(tie.name, tie.rule); });
}

void DTypePolicy::require_match(const std::string& option, const std::string& module) const {
  std::vector<std::string_view> all;
  for (const LogicalTensor& tensor : checkpoint_.tensors) {
    if (names(module, tensor)) return;
    all.push_back(tensor.name);
  }
  // An architecture may protect a module that this checkpoint leaves out.
  if (!option.starts_with("--")) {
    for (const ModelTensor& tensor : checkpoint_.model->tensors) {
      if (has_components(tensor.name, module)) return;
    }
  }
  throw refusal(option, ": ", in_quotes(module),
                " matches no whole dotted components of any tensor's name",
                suggest(module, component_runs(all, split_text(module, '.').size())));
}

const DTypePolicy::Override* DTypePolicy::override_for(const LogicalTensor& tensor) const {
  // --keep-fp32 always applies, and stands first.
  const Override* chosen = nullptr;
  for (const Override& given : overrides_) {
    if (!names(given.module, tensor)) continue;
    if (given.option == "--keep-fp32") return &given;
    if (chosen != nullptr &&
        chosen->dtype.value_or(tensor.dtype) != given.dtype.value_or(tensor.dtype)) {
      throw refusal(chosen->option, ' ', in_quotes(chosen->module), " and ", given.option, ' ',
                    in_quotes(given.module), " give ", in_quotes(tensor.name),
                    " different dtypes; narrow one of the names");
    }
    chosen = &given;
  }
  return chosen;
}

DType DTypePolicy::by_default(const LogicalTensor& tensor, const Declared& declared) const {
  const auto names_it = [&](const std::string& module) { return names(module, tensor); };
  if (declared.dtype_is_final) return declared.dtype.value_or(tensor.dtype);
  if (keeps_stored_) return tensor.dtype;
  if (std::ranges::any_of(protected_, names_it) || (protects_ && declared.keep_fp32) ||
      (protects_strict_ && declared.keep_fp32_strict)) {
    return DType::float32;
  }
  if (std::ranges::any_of(left_as_stored_, names_it)) return tensor.dtype;
  // In a quantised checkpoint, what no rule explains may be a scale.
  if (quantized_ && tensor.rule < 0) return tensor.dtype;
  // Whoever stored it wider than the rest had a reason, which no rule is there to give.
  const bool is_spoken_for = tensor.rule >= 0 && checkpoint_.model->architecture.has_last_word();
  const bool stands_out = !is_spoken_for && width(tensor.dtype) > widest_narrowed_;
  return declared.dtype.value_or(stands_out ? tensor.dtype : model_dtype_.value_or(tensor.dtype));
}

DType DTypePolicy::of(const LogicalTensor& tensor, const Declared& declared) const {
  if (!is_castable(tensor.dtype)) return tensor.dtype;
  if (tensor.is_quantized_part)
    return declared.dtype_is_final ? by_default(tensor, declared) : tensor.dtype;
  const Override* given = override_for(tensor);
  const DType dtype =
      given != nullptr ? given->dtype.value_or(tensor.dtype) : by_default(tensor, declared);
  const auto names_it = [&](const std::string& module) { return names(module, tensor); };
  return width(dtype) < 4 && std::ranges::any_of(promoted_, names_it) ? DType::float32 : dtype;
}

}  // namespace tpload
