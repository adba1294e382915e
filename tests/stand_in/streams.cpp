#include "streams.h"

#include <map>
#include <utility>

void CUstream_st::push(std::function<bool()> step) {
  work.push_back(std::move(step));
  ++queued;
  polls = 0;
}

bool CUstream_st::run_to(std::int64_t count) {
  while (queued - std::ssize(work) < count) {
    if (!work.front()()) return false;
    work.pop_front();
  }
  return true;
}

namespace tpload::stand_in {

std::unique_lock<std::recursive_mutex> lock_gpus() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

int& nccl_groups_in_flight(int device) {
  static auto& groups = *new std::map<int, int>;
  return groups[device];
}

Tally& tally() {
  static Tally counts;
  return counts;
}

// Streams are never freed: a destroyed one still holds on to the memory of its unfinished work.
cudaStream_t new_stream() {
  static auto& streams = *new std::deque<CUstream_st>;
  return &streams.emplace_back(CUstream_st{current_device()});
}

CUstream_st& usable_stream(cudaStream_t stream) {
  static auto& defaults = *new std::map<int, cudaStream_t>;
  if (stream == nullptr) {
    cudaStream_t& found = defaults[current_device()];
    if (found == nullptr) found = new_stream();
    return *found;
  }
  if (stream->destroyed) misuse("a stream was used after it was destroyed");
  if (stream->device != current_device()) {
    misuse("a stream of cuda:", stream->device, " was used while the current device is ",
           current_device());
  }
  return *stream;
}

}  // namespace tpload::stand_in
