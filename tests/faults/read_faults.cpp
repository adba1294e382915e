// Preloaded into one rank, this spoils its reads of weights as READ_FAULT says. Those are told from
// the reads of headers by their thread.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string_view>

namespace {

std::atomic<int> reads_so_far = 0;

}  // namespace

extern "C" ssize_t pread(int descriptor, void* buffer, size_t bytes, off_t offset) {
  static auto* const real = reinterpret_cast<decltype(&pread)>(dlsym(RTLD_NEXT, "pread"));
  const char* setting = std::getenv("READ_FAULT");
  if (setting == nullptr || gettid() == getpid()) return real(descriptor, buffer, bytes, offset);
  const std::string_view fault = setting;
  const int number = ++reads_so_far;
  if (fault == "short") return real(descriptor, buffer, bytes > 4096 ? 4096 : bytes, offset);
  if (number < 3) return real(descriptor, buffer, bytes, offset);
  if (fault == "error" || (fault == "transient" && number < 5)) {
    errno = EIO;
    return -1;
  }
  if (fault == "end") return 0;
  if (fault == "stop") raise(SIGSTOP);
  if (fault == "kill") raise(SIGKILL);
  while (fault == "hang") pause();
  return real(descriptor, buffer, bytes, offset);
}
