#include "pipeline/option_table.h"

#include <array>

#include "core/byte_size.h"
#include "core/errors.h"
#include "core/most_ranks.h"
#include "schedule/request.h"

namespace tpload {
namespace {

int whole_number(const std::string& text) {
  const auto number = parse_integer(text);
  if (!number || *number < 0 || *number > kMostRanks) {
    throw refusal(in_quotes(text), " is not a whole number from 0 to ", kMostRanks);
  }
  return static_cast<int>(*number);
}

double seconds(const std::string& text) {
  const auto number = parse_number(text);
  if (!number) throw refusal(in_quotes(text), " is not a number of seconds");
  return *number;
}

/// `names` are in the order of the enum.
template <class Choice>
Choice one_of(const std::string& text, std::initializer_list<std::string_view> names) {
  return static_cast<Choice>(choice_index(text, names));
}

std::pair<std::string, std::string> assignment(const std::string& text) {
  const std::size_t sign = text.find('=');
  if (sign == std::string::npos) throw refusal(in_quotes(text), " lacks an '='");
  return {text.substr(0, sign), text.substr(sign + 1)};
}

void add_budgets(const std::string& text, std::map<std::string, int64_t>& budgets) {
  for (const std::string& item : split_text(text, ',')) {
    auto [device, size] = assignment(item);
    std::erase(device, ' ');
    if (!budgets.emplace(device, parse_byte_size(size)).second)
      throw refusal(in_quotes(device), " is given twice");
  }
}

template <class Value>
std::string show(const std::map<std::string, Value>& map) {
  std::string text;
  for (const auto& [key, value] : map) text += cat(key, '=', value, ' ');
  return text;
}

using enum OptionSpec::Group;
using Text = const std::string&;

// clang-format off
const OptionSpec kSpecs[] = {  // NOLINT(modernize-avoid-c-arrays): its length is its own business.
    {placement, "tp", "N", "Tensor-parallel size (default: for load the ranks left, else 1)",
     [](Options& o, Text text) { o.tp = whole_number(text); },
     [](const Options& o) { return o.tp ? cat(*o.tp) : ""; }},
    {placement, "pp", "N", "Pipeline stages (default: 1, or those of the device map)",
     [](Options& o, Text text) { o.pp = whole_number(text); },
     [](const Options& o) { return o.pp ? cat(*o.pp) : ""; }},
    {placement, "dp", "N", "Data-parallel replicas (default: 1)",
     [](Options& o, Text text) { o.dp = whole_number(text); },
     [](const Options& o) { return cat(o.dp); }},
    {placement, "expert-parallel", "", "Deal whole experts over the tp group, rather than split each",
     [](Options& o, Text text) { o.expert_parallel = is_on(text); },
     [](const Options& o) { return cat(o.expert_parallel); }},
    {placement, "uneven", "", "Where heads or rows do not divide, the first ranks take one more",
     [](Options& o, Text text) { o.uneven = is_on(text); },
     [](const Options& o) { return cat(o.uneven); }},
    {placement, "dtype", "auto|fp32|fp16|bf16", "The model's dtype (default: the config's)",
     [](Options& o, Text text) { o.dtype = text; },
     [](const Options& o) { return o.dtype; }},
    {placement, "keep-fp32", "NAME", "Hold this module in fp32; repeatable",
     [](Options& o, Text text) { o.keep_fp32.push_back(text); },
     [](const Options& o) { return join(o.keep_fp32); }, true},
    {placement, "keep-stored", "NAME", "Hold this module as it is stored; repeatable",
     [](Options& o, Text text) { o.keep_stored.push_back(text); },
     [](const Options& o) { return join(o.keep_stored); }, true},
    {placement, "dtype-of", "NAME=DTYPE", "Hold this module in another dtype; repeatable",
     [](Options& o, Text text) { o.dtype_of[assignment(text).first] = assignment(text).second; },
     [](const Options& o) { return show(o.dtype_of); }, true},
    {placement, "promote-trainable", "NAME", "Widen this module to fp32 for fine-tuning; repeatable",
     [](Options& o, Text text) { o.promote_trainable.push_back(text); },
     [](const Options& o) { return join(o.promote_trainable); }, true},
    {placement, "model", "FILE|none", "An architecture file of your own (default: detected)",
     [](Options& o, Text text) { o.model = text; },
     [](const Options& o) { return o.model; }},
    {placement, "layout", "native|hf|meta|vllm", "Names, fusing and row order of the result",
     [](Options& o, Text text) { o.layout = text; },
     [](const Options& o) { return o.layout; }},
    {placement, "overlay", "CKPT", "Apply another checkpoint, or a diff, on top; repeatable",
     [](Options& o, Text text) { o.overlays.push_back(text); },
     [](const Options& o) { return join(o.overlays); }, true},
    {devices, "device-map", "STRATEGY|FILE", "auto, balanced, balanced_low_0, sequential, or a JSON map",
     [](Options& o, Text text) { o.device_map = text; },
     [](const Options& o) { return o.device_map; }},
    {devices, "max-memory", "0=SIZE,cpu=SIZE", "Budgets for each rank of a stage (default: what is free)",
     [](Options& o, Text text) { add_budgets(text, o.max_memory); },
     [](const Options& o) { return show(o.max_memory); }, true},
    {devices, "reserve", "SIZE", "Room to leave in each stage, for the KV cache and activations",
     [](Options& o, Text text) { o.reserve = parse_byte_size(text); },
     [](const Options& o) { return cat(o.reserve); }},
    {devices, "no-split", "CLASS|none", "Modules that stay on one device (default: layers); repeatable",
     [](Options& o, Text text) { o.no_split.push_back(text); },
     [](const Options& o) { return join(o.no_split); }, true},
    {devices, "offload-dir", "DIR", "The home of modules mapped to disk",
     [](Options& o, Text text) { o.offload_dir = text; },
     [](const Options& o) { return std::string(o.offload_dir.empty() ? "" : "DIR"); }},
    {run, "verify", "", "Check what arrived against what was read, and any recorded digests",
     [](Options& o, Text text) { o.verify = is_on(text); },
     [](const Options& o) { return cat(o.verify); }},
    {run, "allow-overflow", "", "Let a cast turn a finite value into infinity",
     [](Options& o, Text text) { o.allow_overflow = is_on(text); },
     [](const Options& o) { return cat(o.allow_overflow); }},
    {run, "device", "auto|cuda|cpu", "Where the weights go (default: a GPU if there is one)",
     [](Options& o, Text text) { o.device = one_of<DeviceKind>(text, {"auto", "cuda", "cpu"}); }},
    {run, "gpu", "INDEX", "This rank's GPU (default: the only visible one, else the local rank's)",
     [](Options& o, Text text) { o.gpu = whole_number(text); }},
    {run, "exchange", "auto|always|never", "Whether ranks send each other what they read",
     [](Options& o, Text text) { o.exchange = one_of<Exchange>(text, {"auto", "always", "never"}); },
     [](const Options& o) { return std::string(std::array{"auto", "always", "never"}[static_cast<int>(o.exchange)]); }},
    {run, "staging", "SIZE", "A rank's buffers for weights in flight (default: 256MiB; least: 1MiB)",
     [](Options& o, Text text) { o.staging = parse_byte_size(text); },
     [](const Options& o) { return cat(o.staging); }},
    {run, "timeout", "SECONDS", "The longest wait without progress (default: 300)",
     [](Options& o, Text text) { o.timeout = seconds(text); }},
    {run, "io", "auto|cached|direct|buffered", "How to read (default: by file system and page cache)",
     [](Options& o, Text text) { o.io = one_of<Io>(text, {"auto", "cached", "direct", "buffered"}); },
     [](const Options& o) { return std::string(std::array{"auto", "cached", "direct", "buffered"}[static_cast<int>(o.io)]); }},
    {run, "threads", "N", "Reader threads for each rank (default: by CPUs and storage)",
     [](Options& o, Text text) { o.threads = whole_number(text); }},
    {run, "trace", "FILE", "Write a timeline of all ranks here, for Perfetto",
     [](Options& o, Text text) { o.trace = text; }},
};
// clang-format on

void require_within(const char* option, int value, int most) {
  if (value < 1 || value > most)
    throw refusal(option, " must be from 1 to ", most, ", not ", value);
}

}  // namespace

std::span<const OptionSpec> option_specs() { return kSpecs; }

int choice_index(const std::string& text, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, text);
  if (found == names.end()) throw refusal(in_quotes(text), " is none of ", join(names));
  return static_cast<int>(found - names.begin());
}

bool is_on(const std::string& text) { return choice_index(text, {"false", "true"}) == 1; }

void validate(const Options& options) {
  require_within("--tp", options.tp.value_or(1), kMostRanks);
  require_within("--pp", options.pp.value_or(1), kMostRanks);
  require_within("--dp", options.dp, kMostRanks);
  require_within("--threads", options.threads.value_or(1), 1024);
  if (options.staging < StagingBudget::kLeast) {
    throw refusal("--staging must be at least 1MiB, not ", options.staging, " bytes");
  }
  if (options.reserve < 0) throw refusal("--reserve must not be negative");
  if (!(options.timeout > 0)) throw refusal("--timeout must be above 0 seconds");
}

}  // namespace tpload
