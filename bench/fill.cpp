// One core's CPU time for each way to get a cached file into fresh memory.
//
//   build/bench_fill FILE      a file of at least 256 MiB; its contents do not matter

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <ctime>
#include <iostream>

#include "core/errors.h"
#include "device/cast.h"
#include "device/host_memory.h"
#include "store/local/descriptor.h"
#include "store/store.h"

namespace tpload {
namespace {

constexpr int64_t kBytes = 256 * kMiB;
constexpr int64_t kPiece = 2 * kMiB;
constexpr int64_t kWindow = 256 * kKiB;
constexpr int kRuns = 9;
constexpr double kScale = 1.5e9 / kBytes;

/// Brings the piece of the file at `offset` to `target`.
using Fill = std::function<void(int64_t offset, std::byte* target)>;
using Move = std::function<void(const std::byte* source, std::byte* target, int64_t bytes)>;

void copy_bytes(const std::byte* source, std::byte* target, int64_t bytes) {
  std::memcpy(target, source, bytes);
}

void cast_bytes(const std::byte* source, std::byte* target, int64_t bytes) {
  cast_run(DType::bfloat16, source, DType::float16, target, bytes / 2);
}

/// The kernel gives each page its contents as it makes it, and so need not clear it first.
void copy_by_userfaultfd(const std::byte* source, std::byte* target, int64_t bytes) {
  const Descriptor faults(static_cast<int>(syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY)));
  const uffdio_range range{reinterpret_cast<std::uintptr_t>(target),
                           static_cast<std::uint64_t>(bytes)};
  uffdio_api api{.api = UFFD_API};
  uffdio_register registration{.range = range, .mode = UFFDIO_REGISTER_MODE_MISSING};
  uffdio_copy copy{range.start, reinterpret_cast<std::uintptr_t>(source), range.len};
  if (!faults || ioctl(faults.get(), UFFDIO_API, &api) != 0 ||
      ioctl(faults.get(), UFFDIO_REGISTER, &registration) != 0 ||
      ioctl(faults.get(), UFFDIO_COPY, &copy) != 0)
    throw failure("userfaultfd failed: ", errno_text());
}

Fill through_a_buffer(const File& file, const Move& move) {
  return [&file, move, buffer = map_host_memory(kWindow)](int64_t offset, std::byte* target) {
    for (int64_t at = 0; at < kPiece; at += kWindow) {
      file.read_into({offset + at, offset + at + kWindow}, buffer.get());
      move(buffer.get(), target + at, kWindow);
    }
  };
}

Fill through_a_mapping(const File& file, const Move& move) {
  const auto opened = std::make_shared<Descriptor>(open(file.path().c_str(), O_RDONLY));
  return [opened, move](int64_t offset, std::byte* target) {
    void* source =
        mmap(nullptr, kPiece, PROT_READ, MAP_SHARED | MAP_POPULATE, opened->get(), offset);
    if (source == MAP_FAILED) throw failure("cannot map the file: ", errno_text());
    move(static_cast<const std::byte*>(source), target, kPiece);
    munmap(source, kPiece);
  };
}

double cpu_seconds_of(const Fill& fill) {
  const Buffer memory = map_host_memory(kBytes);
  const std::clock_t start = std::clock();
  for (int64_t offset = 0; offset < kBytes; offset += kPiece) fill(offset, memory.get() + offset);
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

void compare_ways(const File& file) {
  if (file.size() < kBytes) throw refusal("the file has less than 256 MiB");
  const std::vector<std::pair<const char*, Fill>> ways{
      {"only clearing the pages", [](int64_t, std::byte* target) { *target = std::byte{1}; }},
      {"pread",
       [&](int64_t at, std::byte* target) {
         file.read_into({at, at + kPiece}, target);
       }},
      {"a mapping and memcpy", through_a_mapping(file, copy_bytes)},
      {"pread and a cast", through_a_buffer(file, cast_bytes)},
      {"a mapping and a cast", through_a_mapping(file, cast_bytes)},
      {"UFFDIO_COPY", through_a_mapping(file, copy_by_userfaultfd)}};
  std::vector<std::vector<double>> times(ways.size());
  for (int run = 0; run < kRuns; ++run) {
    for (std::size_t way = 0; way < ways.size(); ++way)
      times[way].push_back(cpu_seconds_of(ways[way].second));
  }
  for (std::size_t way = 0; way < ways.size(); ++way) {
    std::ranges::sort(times[way]);
    std::cout << fixed_point(times[way][kRuns / 2] * kScale, 2)
              << " s for 1.5 GB: " << ways[way].first << '\n';
  }
}

}  // namespace
}  // namespace tpload

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw tpload::refusal("usage: bench_fill FILE");
    tpload::compare_ways(*tpload::open_file(argv[1]));
  } catch (const tpload::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
