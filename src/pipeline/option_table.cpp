#include "pipeline/option_table.h"

#include <array>
#include <ranges>

#include "core/address.h"
#include "core/byte_size.h"
#include "core/errors.h"
#include "core/most_ranks.h"
#include "schedule/request.h"

namespace tpload {
namespace {

// An option's type says how its text is read.

void read_option(const std::string& text, int& value) {
  const auto number = parse_integer(text);
  if (!number || *number < 0 || *number > kMostRanks) {
    throw refusal(in_quotes(text), " is not a whole number from 0 to ", kMostRanks);
  }
  value = static_cast<int>(*number);
}

void read_option(const std::string& text, double& seconds) {
  const auto number = parse_number(text);
  if (!number) throw refusal(in_quotes(text), " is not a number of seconds");
  seconds = *number;
}

void read_option(const std::string& text, std::optional<int>& value) {
  read_option(text, value.emplace());
}
void read_option(const std::string& text, int64_t& bytes) { bytes = parse_byte_size(text); }
void read_option(const std::string& text, bool& flag) { flag = is_on(text); }
void read_option(const std::string& text, std::string& value) { value = text; }
void read_option(const std::string& text, std::vector<std::string>& list) { list.push_back(text); }

std::pair<std::string, std::string> assignment(const std::string& text) {
  const std::size_t sign = text.find('=');
  if (sign == std::string::npos) throw refusal(in_quotes(text), " lacks an '='");
  return {text.substr(0, sign), text.substr(sign + 1)};
}

void read_option(const std::string& text, std::map<std::string, std::string>& values) {
  values[assignment(text).first] = assignment(text).second;
}

void read_option(const std::string& text, std::map<std::string, int64_t>& budgets) {
  for (const std::string& item : split_text(text, ',')) {
    auto [device, size] = assignment(item.find('=') == std::string::npos ? "*=" + item : item);
    std::erase(device, ' ');
    if (!budgets.emplace(device, parse_byte_size(size)).second)
      throw refusal(in_quotes(device), " is given twice");
  }
}

std::string shown_option(const auto& value) { return cat(value); }
std::string shown_option(const std::optional<int>& value) { return value ? cat(*value) : ""; }
std::string shown_option(const std::vector<std::string>& list) { return join(list); }

template <class Value>
std::string shown_option(const std::map<std::string, Value>& map) {
  std::string text;
  for (const auto& [key, value] : map) text += cat(key, '=', value, ' ');
  return text;
}

/// One in which the ranks may differ, but for what `shared` gives. An enum's `value_name` lists its
/// names in order.
template <class Value>
OptionSpec own_option(Value Options::*member, OptionSpec spec, decltype(spec.shared) shared = {}) {
  const std::string_view names = spec.value_name;
  spec.set = [=](Options& options, const std::string& text) {
    if constexpr (std::is_enum_v<Value>) {
      options.*member = static_cast<Value>(choice_index(text, names));
    } else {
      read_option(text, options.*member);
    }
  };
  spec.shared = std::move(shared);
  spec.repeatable = std::ranges::range<Value> && !std::is_same_v<Value, std::string>;
  return spec;
}

template <class Value>
OptionSpec shared_option(Value Options::*member, const OptionSpec& spec) {
  return own_option(member, spec, [=](const Options& options) {
    if constexpr (std::is_enum_v<Value>) {
      return split_text(spec.value_name, '|').at(static_cast<std::size_t>(options.*member));
    } else {
      return shown_option(options.*member);
    }
  });
}

void require_within(const char* option, int value, int most) {
  if (value < 1 || value > most)
    throw refusal(option, " must be from 1 to ", most, ", not ", value);
}

}  // namespace

std::span<const OptionSpec> option_specs() {
  using enum OptionSpec::Group;
  // clang-format off
  static const std::array all{
    shared_option(&Options::tp, {placement, "tp", "N", "Tensor-parallel size (default: for load the ranks left, else 1)"}),
    shared_option(&Options::pp, {placement, "pp", "N", "Pipeline stages (default: 1, or those of the device map)"}),
    shared_option(&Options::dp, {placement, "dp", "N", "Data-parallel replicas (default: 1)"}),
    shared_option(&Options::expert_parallel, {placement, "expert-parallel", "", "Deal whole experts over the tp group, rather than split each"}),
    shared_option(&Options::uneven, {placement, "uneven", "", "Where heads or rows do not divide, the first ranks take one more"}),
    shared_option(&Options::dtype, {placement, "dtype", "auto|fp32|fp16|bf16", "The model's dtype (default: the config's)"}),
    shared_option(&Options::keep_fp32, {placement, "keep-fp32", "NAME", "Hold this module in fp32; repeatable"}),
    shared_option(&Options::keep_stored, {placement, "keep-stored", "NAME", "Hold this module as it is stored; repeatable"}),
    shared_option(&Options::dtype_of, {placement, "dtype-of", "NAME=DTYPE", "Hold this module in another dtype; repeatable"}),
    shared_option(&Options::promote_trainable, {placement, "promote-trainable", "NAME", "Widen this module to fp32 for fine-tuning; repeatable"}),
    shared_option(&Options::model, {placement, "model", "NAME|FILE|none", "A built-in architecture, or a file of your own (default: detected)"}),
    shared_option(&Options::layout, {placement, "layout", "native|hf|meta|megatron|vllm", "Names, fusing and row order of the result"}),
    shared_option(&Options::overlays, {placement, "overlay", "CKPT", "Apply another checkpoint, or a diff, on top; repeatable"}),
    shared_option(&Options::adapters, {placement, "adapter", "PATH", "Merge a PEFT LoRA adapter into the weights; repeatable"}),
    shared_option(&Options::device_map, {devices, "device-map", "STRATEGY|FILE", "auto, balanced, balanced_low_0, sequential, or a JSON map"}),
    shared_option(&Options::max_memory, {devices, "max-memory", "SIZE|0=SIZE,cpu=SIZE", "Budgets for each rank of a stage (default: what is free)"}),
    shared_option(&Options::reserve, {devices, "reserve", "SIZE", "Room to leave in each stage, for the KV cache and activations"}),
    shared_option(&Options::no_split, {devices, "no-split", "CLASS|none", "Modules that stay on one device (default: layers); repeatable"}),
    own_option(&Options::offload_dir, {devices, "offload-dir", "DIR", "The home of modules mapped to disk"},
               [](const Options& options) { return options.offload_dir.empty() ? "" : "DIR"; }),
    shared_option(&Options::verify, {run, "verify", "", "Check what arrived against what was read, and any recorded digests"}),
    shared_option(&Options::allow_overflow, {run, "allow-overflow", "", "Let a cast turn a finite value into infinity"}),
    own_option(&Options::device, {run, "device", "auto|cuda|cpu", "Where the weights go (default: a GPU if there is one)"}),
    own_option(&Options::gpu, {run, "gpu", "INDEX", "This rank's GPU (default: the only visible one, else the local rank's)"}),
    shared_option(&Options::exchange, {run, "exchange", "auto|always|never", "Whether ranks send each other what they read"}),
    shared_option(&Options::staging, {run, "staging", "SIZE", "A rank's buffers for weights in flight (default: 256MiB; least: 1MiB)"}),
    own_option(&Options::timeout, {run, "timeout", "SECONDS", "The longest wait without progress (default: 300)"}),
    shared_option(&Options::io, {run, "io", "auto|cached|direct|buffered", "How to read (default: by file system and page cache)"}),
    own_option(&Options::threads, {run, "threads", "N", "Reader threads for each rank (default: by CPUs and storage)"}),
    own_option(&Options::trace, {run, "trace", "FILE", "Write a timeline of all ranks here, for Perfetto"}),
  };
  // clang-format on
  return all;
}

int choice_index(const std::string& text, std::string_view choices) {
  const std::vector<std::string> names = split_text(choices, '|');
  const auto found = std::ranges::find(names, text);
  if (found == names.end()) throw refusal(in_quotes(text), " is none of ", join(names));
  return static_cast<int>(found - names.begin());
}

bool is_on(const std::string& text) { return choice_index(text, "false|true") == 1; }

void validate(const Options& options) {
  require_within("--tp", options.tp.value_or(1), kMostRanks);
  require_within("--pp", options.pp.value_or(1), kMostRanks);
  require_within("--dp", options.dp, kMostRanks);
  require_within("--threads", options.threads.value_or(1), 1024);
  if (options.staging < StagingBudget::kLeast) {
    throw refusal("--staging must be at least 1MiB, not ", options.staging, " bytes");
  }
  within("--offload-dir", [&] { require_local(options.offload_dir); });
  if (options.reserve < 0) throw refusal("--reserve must not be negative");
  if (!(options.timeout > 0)) throw refusal("--timeout must be above 0 seconds");
}

}  // namespace tpload
