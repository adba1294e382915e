#include "core/leak.h"

#include <mutex>
#include <vector>

namespace tpload {

void leak(std::any owner) {
  static std::mutex mutex;
  // Never destroyed, and still reachable, so that leak checkers let it be.
  static auto* const owners = new std::vector<std::any>;
  const std::lock_guard lock(mutex);
  owners->push_back(std::move(owner));
}

}  // namespace tpload
