#pragma once

#include <cstdint>
#include <cstdlib>
#include <vector>

// The GPUs that the environment asks for.

namespace tpload::stand_in {

inline std::int64_t setting(const char* name, std::int64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' ? std::strtoll(text, nullptr, 10) : fallback;
}

inline std::int64_t gpu_capacity() {
  return setting("TPLOAD_STAND_IN_MEMORY", std::int64_t{16} << 30);
}

/// The card behind each device index. As in CUDA, the list ends at its first invalid entry.
inline std::vector<int> visible_cards() {
  const std::int64_t installed = setting("TPLOAD_STAND_IN_GPUS", 8);
  std::vector<int> cards;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) {
    for (int card = 0; card < installed; ++card) cards.push_back(card);
    return cards;
  }
  for (char* end = nullptr;; list = end + 1) {
    const long card = std::strtol(list, &end, 10);
    if (end == list || card < 0 || card >= installed) return cards;
    cards.push_back(static_cast<int>(card));
    if (*end != ',') return cards;
  }
}

}  // namespace tpload::stand_in
