// A mount that numbers a file anew each time that it is asked about it by its path.
//
//   FAULT_FILE_SYSTEM   the type that statfs reports, in decimal

#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <atomic>
#include <cstdlib>
#include <string>

extern "C" {

int stat(const char* path, struct stat* status) noexcept {
  static std::atomic<ino_t> evictions = 0;
  const auto real = reinterpret_cast<int (*)(const char*, struct stat*)>(dlsym(RTLD_NEXT, "stat"));
  const int result = real(path, status);
  if (result == 0 && std::string_view(path).ends_with(".safetensors"))
    status->st_ino += ++evictions;
  return result;
}

int statfs(const char* path, struct statfs* system) noexcept {
  const auto real =
      reinterpret_cast<int (*)(const char*, struct statfs*)>(dlsym(RTLD_NEXT, "statfs"));
  const int result = real(path, system);
  if (const char* type = std::getenv("FAULT_FILE_SYSTEM")) system->f_type = std::stol(type);
  return result;
}
}
