#include "operations/transfer/transfer.h"

#include <list>

#include "core/errors.h"
#include "core/wire.h"
#include "operations/transfer/offers.h"
#include "operations/transfer/terms.h"
#include "pipeline/agreement.h"
#include "pipeline/pipeline.h"

namespace tpload {
namespace {

/// The latest few, since a trainer may serve several groups, and an engine may take several turns.
class KeptArrangements {
 public:
  /// Whoever gets one has it alone.
  std::shared_ptr<Arrangement> take(std::uint64_t key) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(kept_, key, &Kept::first);
    if (found == kept_.end()) return nullptr;
    std::shared_ptr<Arrangement> arrangement = std::move(found->second);
    kept_.erase(found);
    return arrangement;
  }

  void put(std::uint64_t key, std::shared_ptr<Arrangement> arrangement) {
    constexpr std::size_t kMost = 8;
    const std::lock_guard lock(mutex_);
    kept_.emplace_front(key, std::move(arrangement));
    if (kept_.size() > kMost) kept_.pop_back();
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    kept_.clear();
  }

 private:
  using Kept = std::pair<std::uint64_t, std::shared_ptr<Arrangement>>;

  std::mutex mutex_;
  std::list<Kept> kept_;
};

KeptArrangements kept_arrangements;

/// Collective. Null unless every rank has kept its part.
std::shared_ptr<Arrangement> take_in_job(Job& job, std::uint64_t key) {
  std::shared_ptr<Arrangement> own = kept_arrangements.take(key);
  const std::string all_have =
      job.reduce(own ? "kept" : "", [](const auto& by_rank) { return std::ranges::min(by_rank); });
  return all_have.empty() ? nullptr : own;
}

std::optional<std::string> layout_as_saved(const Checkpoint& source) {
  return source.model ? std::optional<std::string>("hf") : std::nullopt;
}

}  // namespace

Transferred transfer_weights(Job& job, const Party& party, const Options& options,
                             const Caller& caller) {
  require_same_call(job, "transfer of tpload " TPLOAD_VERSION);
  const Offer offer = make_offer(party, options.model);
  const Terms terms = agree_on_terms(job, party, offer, options);
  if (!terms.someone_wants) return {std::nullopt, terms.someone_goes_on};

  const std::shared_ptr<Arrangement> kept = take_in_job(job, terms.key);
  const Opening opening{terms.serves_an_engine ? layout_as_saved : LayoutChoice(), caller};
  Pipeline pipeline(job, offer, terms.options, opening, terms.recipient, kept);
  if (const auto& missing = pipeline.checkpoint().missing;
      terms.serves_an_engine && !missing.empty()) {
    throw refusal("no rank holds ", printable(join(missing, ", ", 4)),
                  ", which the model has; pass all of it as the source");
  }
  pipeline.run();
  Filled filled = filled_by(pipeline);
  filled.report.reused_schedule = kept != nullptr;
  if (auto arrangement = pipeline.take_if_reusable())
    kept_arrangements.put(terms.key, std::move(arrangement));
  return {std::move(filled), terms.someone_goes_on};
}

void drop_what_is_kept() {
  kept_arrangements.clear();
  process_nccl_keeper().swap({});
}

}  // namespace tpload
