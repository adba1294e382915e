#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/clock.h"
#include "store/local/local_store.h"

namespace tpload {
namespace {

constexpr int kSamples = 32;

constexpr std::array<unsigned, 2> kMemoryFileSystems{0x01021994 /* tmpfs */,
                                                     0x858458f6 /* ramfs */};
constexpr std::array<unsigned, 10> kNetworkFileSystems{
    0x6969 /* NFS */,      0x0bd00bd0 /* Lustre */,
    0x47504653 /* GPFS */, 0x19830326 /* BeeGFS */,
    0x00c36400 /* Ceph */, 0xff534d42 /* CIFS */,
    0xfe534d42 /* SMB2 */, 0x65735546 /* FUSE */,
    0x01021997 /* 9p */,   0x18031977 /* WekaFS */};

/// Away from the start and the end, where reading the headers has warmed the cache.
int64_t sample_offset(const File& file, int sample) {
  return file.size() / (2 * int64_t{kSamples}) * (2 * sample + 1);
}

/// For a file that we neither own nor may write, mincore calls every page resident.
bool mincore_tells_the_truth(const File& file, int descriptor) {
  struct stat status {};
  return (fstat(descriptor, &status) == 0 && status.st_uid == geteuid()) ||
         faccessat(AT_FDCWD, file.path().c_str(), W_OK, AT_EACCESS) == 0;
}

int resident_samples(const File& file, int descriptor) {
  // The mapping is never touched, so a file that shrinks meanwhile cannot raise SIGBUS.
  void* mapping = mmap(nullptr, file.size(), PROT_READ, MAP_SHARED, descriptor, 0);
  if (mapping == MAP_FAILED) return 0;
  const int64_t page = sysconf(_SC_PAGESIZE);
  int resident = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    unsigned char state = 0;
    char* address = static_cast<char*>(mapping) + round_down(sample_offset(file, sample), page);
    if (mincore(address, 1, &state) == 0) resident += state & 1;
  }
  munmap(mapping, file.size());
  return resident;
}

/// A read from the page cache takes a few microseconds; one from any disk takes tens.
bool reads_at_memory_speed(const File& file, int descriptor) {
  constexpr double kSlowSeconds = 20e-6;
  constexpr int kMostSlow = 4;
  // Probing warms what it reads, so the next load must look elsewhere.
  const int64_t shift = static_cast<int64_t>(now() * 1e6) * 4096 % (sample_offset(file, 0) + 1);
  int slow = 0;
  for (int sample = 0; sample < kSamples && slow <= kMostSlow; ++sample) {
    char byte = 0;
    const double start = now();
    const bool read = pread(descriptor, &byte, 1, sample_offset(file, sample) - shift) == 1;
    slow += !read || now() - start > kSlowSeconds ? 1 : 0;
  }
  return slow <= kMostSlow;
}

}  // namespace

Access probe_access(const File& file, int descriptor) {
  struct statfs system {};
  fstatfs(descriptor, &system);
  const auto is_on = [&](const auto& systems) {
    return std::ranges::count(systems, static_cast<unsigned>(system.f_type)) > 0;
  };
  if (is_on(kNetworkFileSystems)) return Access::buffered;
  if (is_on(kMemoryFileSystems) || file.size() < kMiB) return Access::cached;
  const bool warm = mincore_tells_the_truth(file, descriptor)
                        ? resident_samples(file, descriptor) >= kSamples * 3 / 4
                        : reads_at_memory_speed(file, descriptor);
  return warm ? Access::cached : Access::direct;
}

}  // namespace tpload
