// Preloaded into a rank, this shows the tests what it does, and plays a machine that they lack.
//
//   SPY_LOG        gets a line for each read, each madvise and the exit, with the thread's CPUs
//   SPY_ROOT       its files stand in for those at the same paths under /sys and /proc
//   SPY_DELAY      the milliseconds that each read waits
//   SPY_STOP       if set, the rank stops at its first read on a reader thread
//   SPY_MUTE       a path whose stat never returns
//   SPY_SEND_RATE  the bytes per microsecond that Open MPI can send over TCP
//   SPY_MPI        the version that MPI gives

#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>

namespace {

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

std::string own_cpus() {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  std::string list;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) list += (list.empty() ? "" : ",") + std::to_string(cpu);
  }
  return list;
}

void log_event(const char* event, long offset = 0, long bytes = 0, const std::string& path = "-") {
  static const char* const log_path = std::getenv("SPY_LOG");
  if (log_path == nullptr) return;
  static const int log = open(log_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  dprintf(log, "%s %d %s %ld %ld %s\n", event, gettid() == getpid() ? 1 : 0, own_cpus().c_str(),
          offset, bytes, path.c_str());
}

std::string stand_in_for(const std::string& path) {
  const char* root = std::getenv("SPY_ROOT");
  if (root == nullptr || !(path.starts_with("/sys/") || path.starts_with("/proc/"))) return path;
  return access((root + path).c_str(), F_OK) == 0 ? root + path : path;
}

[[gnu::destructor]] void log_exit() { log_event("exit"); }

}  // namespace

extern "C" ssize_t pread(int descriptor, void* buffer, size_t bytes, off_t offset) {
  static auto* const next = real<decltype(pread)>("pread");
  if (const char* delay = std::getenv("SPY_DELAY")) usleep(1000 * std::atoi(delay));
  if (std::getenv("SPY_STOP") != nullptr && gettid() != getpid()) raise(SIGSTOP);
  std::error_code ignored;
  const std::string path =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
  log_event("read", offset, static_cast<long>(bytes), path);
  return next(descriptor, buffer, bytes, offset);
}

extern "C" int madvise(void* address, size_t bytes, int advice) noexcept {
  static auto* const next = real<decltype(madvise)>("madvise");
  log_event("madvise", advice, static_cast<long>(bytes));
  return next(address, bytes, advice);
}

extern "C" ssize_t writev(int descriptor, const iovec* parts, int count) {
  static auto* const next = real<decltype(writev)>("writev");
  const ssize_t sent = next(descriptor, parts, count);
  if (const char* rate = std::getenv("SPY_SEND_RATE"); rate != nullptr && sent > 0)
    usleep(sent / std::atoi(rate));
  return sent;
}

extern "C" int MPI_Get_library_version(char* text, int* length) {
  const char* version = std::getenv("SPY_MPI");
  if (version == nullptr) return real<int(char*, int*)>("MPI_Get_library_version")(text, length);
  *length = static_cast<int>(std::strlen(version));
  std::memcpy(text, version, *length + 1);
  return 0;
}

// What std::ifstream opens its files with.
extern "C" FILE* fopen64(const char* path, const char* mode) {
  static auto* const next = real<FILE*(const char*, const char*)>("fopen64");
  return next(stand_in_for(path).c_str(), mode);
}

extern "C" int stat(const char* path, struct stat* status) noexcept {
  static auto* const next = real<int(const char*, struct stat*)>("stat");
  const char* mute = std::getenv("SPY_MUTE");
  while (mute != nullptr && std::string_view(path) == mute) pause();
  return next(stand_in_for(path).c_str(), status);
}
