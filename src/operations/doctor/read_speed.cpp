#include <atomic>

#include "core/address.h"
#include "core/clock.h"
#include "core/errors.h"
#include "core/worker_pool.h"
#include "device/host_memory.h"
#include "operations/doctor/checkup.h"
#include "store/local/open_file_limit.h"
#include "store/store.h"

namespace tpload {
namespace {

constexpr int kReadersOfFiles = 8;

/// As many as a load has with the default staging.
constexpr int kReadersOfAddresses = 15;
constexpr int64_t kReadBytes = 4 * kMiB;

/// It ends at whichever comes first.
constexpr std::size_t kMostReads = 256;
constexpr double kMostReadSeconds = 2;

struct Stretch {
  const std::string* path = nullptr;
  Range bytes;
};

std::vector<Stretch> own_stretches(const std::vector<SourceFile>& files, int rank, int ranks) {
  std::vector<Stretch> stretches;
  for (const auto& [path, size] : files) {
    for (int64_t begin = 0; begin < size; begin += kReadBytes)
      stretches.push_back({&path, {begin, std::min(begin + kReadBytes, size)}});
  }
  std::rotate(stretches.begin(), stretches.begin() + std::ssize(stretches) * rank / ranks,
              stretches.end());
  stretches.resize(std::min(stretches.size(), kMostReads));
  return stretches;
}

}  // namespace

Speed measure_reading(const std::vector<SourceFile>& files, int rank, int ranks, const Cpus& cpus) {
  std::vector<Stretch> stretches = own_stretches(files, rank, ranks);
  if (stretches.empty()) return {};
  std::map<const std::string*, std::unique_ptr<File>> open;
  const std::size_t most_open = descriptor_share() / 2;
  for (const Stretch& stretch : stretches) {
    if (open.contains(stretch.path) || open.size() == most_open) continue;
    within(printable(*stretch.path),
           [&] { open[stretch.path] = open_file(*stretch.path, Access::direct); });
  }
  std::erase_if(stretches, [&](const Stretch& stretch) { return !open.contains(stretch.path); });
  const int readers = is_address(files.front().path) ? kReadersOfAddresses : kReadersOfFiles;
  const Buffer buffers = map_host_memory(readers * kReadBytes);
  std::atomic<int64_t> bytes = 0;
  const double start = now();
  WorkerPool pool(readers, cpus);
  const PendingPtr reads = pool.run(stretches.size(), [&](std::size_t index, int worker) {
    const Stretch& stretch = stretches[index];
    if (index > 0 && now() - start > kMostReadSeconds) return;
    within(printable(*stretch.path), [&] {
      open.at(stretch.path)->read_aligned(stretch.bytes, buffers.get() + worker * kReadBytes);
    });
    bytes += stretch.bytes.size();
  });
  while (!reads->done()) pool.wait(kMostReadSeconds);
  return {bytes, now() - start};
}

}  // namespace tpload
