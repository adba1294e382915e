// Stands between a process and the calls with which it changes files.
//
//   FAULT_LOG          a file that gets a line for each such call: its name, and the path
//   FAULT_KILL_AT      the process dies of SIGKILL in place of the call with this number, from 0
//   FAULT_STOP_AT      it stops before that call, until it is continued
//   FAULT_FAIL_AT      if the call with this number is an fsync, it fails
//   FAULT_DISK_BYTES   the disk is full after this many bytes
//   FAULT_SYNC_FAILS   1: the disk turns out to be full only when a file is synced, as on NFS
//   FAULT_NFS_LOCKS    1: flock acts as between two NFS clients, on files open for writing only

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

std::atomic<long> calls = 0;

long setting(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? -1 : std::stol(text);
}

std::string path_of(int descriptor) {
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor));
}

/// Counts a call, and returns the C library's function.
template <class Function>
Function* intercept(const char* name, const std::string& path) {
  const long number = calls++;
  if (number == setting("FAULT_KILL_AT")) kill(getpid(), SIGKILL);
  if (number == setting("FAULT_STOP_AT")) raise(SIGSTOP);
  const char* log_path = std::getenv("FAULT_LOG");
  if (FILE* log = log_path == nullptr ? nullptr : std::fopen(log_path, "a")) {
    std::fprintf(log, "%s %s\n", name, path.c_str());
    std::fclose(log);
  }
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

int no_space() {
  errno = ENOSPC;
  return -1;
}

}  // namespace

extern "C" {

ssize_t pwrite(int descriptor, const void* data, size_t bytes, off_t offset) {
  static std::atomic<long> written = 0;
  const auto real =
      intercept<ssize_t(int, const void*, size_t, off_t)>("pwrite", path_of(descriptor));
  if (const long capacity = setting("FAULT_DISK_BYTES"); capacity >= 0) {
    const long room = capacity - written.fetch_add(static_cast<long>(bytes));
    if (room <= 0) return no_space();
    bytes = std::min<size_t>(bytes, room);
  }
  return real(descriptor, data, bytes, offset);
}

int fsync(int descriptor) {
  const std::string path = path_of(descriptor);
  const bool fails = calls == setting("FAULT_FAIL_AT");
  const auto real = intercept<int(int)>("fsync", path);
  if (fails) return no_space();
  if (setting("FAULT_SYNC_FAILS") == 1 && std::filesystem::is_regular_file(path)) return no_space();
  return real(descriptor);
}

int flock(int descriptor, int operation) noexcept {
  if (setting("FAULT_NFS_LOCKS") == 1) {
    if (std::filesystem::is_directory(path_of(descriptor))) return 0;
    if ((fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY) {
      errno = EBADF;
      return -1;
    }
  }
  return reinterpret_cast<int (*)(int, int)>(dlsym(RTLD_NEXT, "flock"))(descriptor, operation);
}

int rename(const char* from, const char* to) noexcept {
  return intercept<int(const char*, const char*)>("rename", to)(from, to);
}

int remove(const char* path) noexcept { return intercept<int(const char*)>("remove", path)(path); }

int mkdir(const char* path, mode_t mode) noexcept {
  return intercept<int(const char*, mode_t)>("mkdir", path)(path, mode);
}
}
