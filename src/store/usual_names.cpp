#include "store/usual_names.h"

#include <iomanip>
#include <set>

#include "core/lists.h"
#include "core/text.h"
#include "core/worker_pool.h"
#include "store/storage.h"

namespace tpload {
namespace {

constexpr const char* kStepTracker = "latest_checkpointed_iteration.txt";

const std::vector<std::string> kUsualNames{"model.safetensors",
                                           "model.safetensors.index.json",
                                           "pytorch_model.bin",
                                           "pytorch_model.bin.index.json",
                                           "consolidated.safetensors",
                                           "consolidated.safetensors.index.json",
                                           "consolidated.pth",
                                           "adapter_model.safetensors",
                                           "adapter_model.bin",
                                           "tpload.json",
                                           ".metadata",
                                           "model_optim_rng.pt",
                                           "model_rng.pt",
                                           kStepTracker,
                                           "config.json",
                                           "params.json",
                                           "generation_config.json",
                                           "adapter_config.json",
                                           "quantize_config.json",
                                           "hf_quant_config.json",
                                           "tpload.unfinished",
                                           "metadata.json",
                                           "common.pt",
                                           "tokenizer.json",
                                           "tokenizer.model",
                                           "tokenizer_config.json",
                                           "special_tokens_map.json",
                                           "added_tokens.json",
                                           "vocab.json",
                                           "vocab.txt",
                                           "merges.txt",
                                           "spiece.model",
                                           "tekken.json",
                                           "chat_template.jinja",
                                           "chat_template.json",
                                           "preprocessor_config.json",
                                           "processor_config.json",
                                           "video_preprocessor_config.json"};

/// Each run of '#' is a number of at least as many digits, counted from 0.
struct CountedName {
  std::string_view pattern;
  bool ends_with_total = false;  ///< The last number says how many there are.
};

constexpr std::array<CountedName, 12> kCountedNames{{
    {"consolidated.##.pth"},
    {"consolidated.##-of-##.model.pth", true},
    {"consolidated.##-of-##.model-diff.pth", true},
    {"model#-mp#.safetensors", true},
    {"model-rank-#-part-#.safetensors"},
    {"__#.metadata"},
    {"mp_rank_##/model_optim_rng.pt"},
    {"mp_rank_##_###/model_optim_rng.pt"},
    {"mp_rank_##_###_###/model_optim_rng.pt"},
    {"mp_rank_##/model_rng.pt"},
    {"mp_rank_##_###/model_rng.pt"},
    {"mp_rank_##_###_###/model_rng.pt"},
}};

struct NameGuess {
  const CountedName* kind = nullptr;
  std::vector<int> numbers;

  std::string name() const {
    std::string text(kind->pattern);
    for (const int number : numbers) {
      const std::size_t at = text.find('#');
      const std::size_t digits = text.find_first_not_of('#', at) - at;
      text.replace(at, digits, cat(std::setw(static_cast<int>(digits)), std::setfill('0'), number));
    }
    return text;
  }
};

std::vector<NameGuess> first_guesses() {
  std::vector<NameGuess> guesses;
  for (const CountedName& kind : kCountedNames) {
    NameGuess first{&kind};
    while (first.name().find('#') != std::string::npos) first.numbers.push_back(0);
    if (!kind.ends_with_total) guesses.push_back(first);
    for (int total = 1; kind.ends_with_total && total <= 64; total *= 2) {
      first.numbers.back() = total;
      guesses.push_back(first);
    }
  }
  return guesses;
}

/// They reach past a few missing files, so that the format's reader can name the gap.
void add_neighbours(const NameGuess& found, std::vector<NameGuess>& guesses) {
  constexpr int kReach = 8;
  for (std::size_t i = 0; i < found.numbers.size() - (found.kind->ends_with_total ? 1 : 0); ++i) {
    for (int step = 1; step <= kReach; ++step) guesses.emplace_back(found).numbers[i] += step;
  }
}

class NameSearch {
 public:
  NameSearch(const std::string& folder, const std::function<bool(const std::string&)>& exists)
      : folder_(folder), exists_(exists) {}

  /// Which of them are there.
  std::vector<char> ask_for(const std::vector<std::string>& names) {
    constexpr int kAtOnce = 32;
    std::vector<char> found(names.size());
    run_on_threads(names.size(), kAtOnce, [&](std::size_t i) {
      found[i] = exists_(path_join(folder_, names[i])) ? 1 : 0;
    });
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (found[i] != 0) names_.insert(names[i]);
    }
    return found;
  }

  void follow_numbers() {
    // A server that has every name would keep this going.
    constexpr std::size_t kMostAsked = 50'000;
    std::set<std::string> asked;
    for (auto guesses = first_guesses(); !guesses.empty() && asked.size() < kMostAsked;) {
      std::erase_if(guesses, [&](const auto& guess) { return !asked.insert(guess.name()).second; });
      const std::vector<char> found = ask_for(transformed(guesses, &NameGuess::name));
      std::vector<NameGuess> next;
      for (std::size_t i = 0; i < guesses.size(); ++i) {
        if (found[i] != 0) add_neighbours(guesses[i], next);
      }
      guesses = std::move(next);
    }
  }

  /// The format's reader judges what the tracker says.
  void follow_tracker() {
    const auto tracker = open_file(path_join(folder_, kStepTracker));
    std::string step;
    std::istringstream(tracker->read({0, std::min<int64_t>(tracker->size(), 64)})) >> step;
    names_.insert(step == "release" ? "release/"
                                    : cat("iter_", std::setw(7), std::setfill('0'), step, '/'));
  }

  bool has(const std::string& name) const { return names_.contains(name); }
  Entry entry() const { return folder_holding({names_.begin(), names_.end()}); }

 private:
  const std::string& folder_;
  const std::function<bool(const std::string&)>& exists_;
  std::set<std::string> names_;
};

}  // namespace

Entry find_usual_names(const std::string& folder,
                       const std::function<bool(const std::string&)>& exists) {
  NameSearch search(folder, exists);
  search.ask_for(kUsualNames);
  search.follow_numbers();
  if (search.has(kStepTracker)) search.follow_tracker();
  Entry entry = search.entry();
  entry.is_guessed = true;
  return entry;
}

}  // namespace tpload
