#include "operations/transfer/terms.h"

#include "core/errors.h"
#include "job/gather.h"
#include "pipeline/option_table.h"
#include "pipeline/pipeline.h"
#include "pipeline/settings.h"

namespace tpload {
namespace {

struct Stance {
  bool wants = false;
  bool goes_on = false;
  bool is_engine = false;
  bool strict = false;
  bool adapts_alone = false;
  bool verify = false;
  DeviceKind device = DeviceKind::cpu;
  int64_t staging = 0;
  std::string layout;
  std::uint64_t hash = 0;

  auto fields() {
    return std::tie(wants, goes_on, is_engine, strict, adapts_alone, verify, device, staging,
                    layout, hash);
  }
};

void refuse_options_for_files(const Options& options) {
  const std::array<std::pair<bool, const char*>, 6> given{{
      {!options.overlays.empty(), "overlay"},
      {!options.adapters.empty(), "adapter"},
      {asks_for_map(options), "a device map"},
      {!options.offload_dir.empty(), "offload-dir"},
      {options.io != Io::automatic, "io"},
      {options.exchange == Exchange::never, "exchange never"},
  }};
  for (const auto& [is_given, name] : given) {
    if (is_given) throw refusal(name, " is for a load from files, not for a transfer; drop it");
  }
}

/// The target decides where a rank works; without one on a GPU, the source does.
Options with_own_device(const Recipient& recipient, const Offer& offer, const Options& given) {
  Options options = following(&recipient, given);
  if (options.device == DeviceKind::cuda) return options;
  for (const Slot::Storage& storage : offer.storages) {
    if (storage.gpu < 0) continue;
    options.gpu = storage.gpu;
    break;
  }
  if (options.gpu || given.device == DeviceKind::cuda) options.device = DeviceKind::cuda;
  return options;
}

std::uint64_t hash_own_part(const Offer& offer, const Recipient& recipient,
                            const Options& options) {
  WireWriter parts;
  parts(offer.holdings, offer.provenance, recipient.base_prefix, recipient.adapt != nullptr,
        options.gpu);
  for (const Slot& slot : recipient.slots) parts(slot.outline());
  for (const OptionSpec& spec : option_specs()) {
    if (spec.shared != nullptr) parts(spec.shared(options));
  }
  return hash_bytes(parts.take());
}

std::string common_layout(const Job& job, const std::vector<Stance>& all) {
  const auto names_one = [](const Stance& stance) { return stance.layout != "native"; };
  const auto first = std::ranges::find_if(all, names_one);
  if (first == all.end()) return "native";
  for (int rank = 0; rank < job.size(); ++rank) {
    if (!(all[rank].wants || names_one(all[rank])) || all[rank].layout == first->layout) continue;
    throw refusal(job.describe(static_cast<int>(first - all.begin())), " asks for the layout ",
                  in_quotes(first->layout), ", and ", job.describe(rank), " for ",
                  in_quotes(all[rank].layout), "; give every target the same");
  }
  return first->layout;
}

}  // namespace

Terms agree_on_terms(Job& job, const Party& party, const Offer& offer, const Options& options) {
  validate(options);
  refuse_options_for_files(options);
  Terms terms{.recipient = party.target.value_or(Recipient{.strict = false})};
  Recipient& recipient = terms.recipient;
  terms.options = with_own_device(recipient, offer, options);
  const std::vector<Stance> all = gather_items<Stance>(
      job, {{party.target.has_value(), party.goes_on, party.is_engine, recipient.strict,
             recipient.adapts_alone, options.verify, terms.options.device, options.staging,
             options.layout, hash_own_part(offer, recipient, terms.options)}});
  const auto any = [&](bool Stance::*flag) { return std::ranges::any_of(all, flag); };
  terms.someone_wants = any(&Stance::wants);
  terms.someone_goes_on = any(&Stance::goes_on);
  terms.serves_an_engine = any(&Stance::is_engine);
  terms.key = hash_bytes(to_wire(all, job.rank()));

  recipient.strict = any(&Stance::strict);
  recipient.adapts_alone = any(&Stance::adapts_alone);
  const auto wanting_among = [&](int ranks) {
    return static_cast<int>(std::ranges::count(std::span(all).first(ranks), true, &Stance::wants));
  };
  recipient.standing = {wanting_among(job.rank()), wanting_among(job.size())};

  terms.options.verify = any(&Stance::verify);
  terms.options.staging = std::ranges::min(all, {}, &Stance::staging).staging;
  terms.options.layout = common_layout(job, all);
  terms.options.exchange = Exchange::always;
  // One transport serves them all, so a rank with tensors on the host may need its GPU too.
  for (const DeviceKind kind : {DeviceKind::automatic, DeviceKind::cuda}) {
    if (std::ranges::count(all, kind, &Stance::device) > 0) terms.options.device = kind;
  }
  return terms;
}

}  // namespace tpload
