#pragma once

#include <shared_mutex>
#include <string>

// What a program removes if it must end without unwinding: on a signal, or with a thread stuck.

namespace tpload {

/// Lists a file or a folder for `remove_drafts`, for as long as this lives.
class Draft {
 public:
  explicit Draft(std::string path);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

 private:
  std::string path_;
};

/// Hold this while making a draft's files, or for a few steps that should not be cut in two.
[[nodiscard]] std::shared_lock<std::shared_timed_mutex> delay_removal_of_drafts();

/// For a process that is about to end: from here on, the calls above never return. It waits only
/// briefly for those who delay it.
void remove_drafts();

}  // namespace tpload
