// The calls at which a fault can strike.
//
//   init, join        MPI_Init_thread, MPI_Comm_idup
//   header            a read of the checkpoint on the main thread
//   plan              looking up the free memory
//   allocate          tpload maps memory for tensors or staging
//   new               a larger allocation on the heap, once MPI has started
//   read, scatter     a read of weights, by a worker; one into several places counts as both
//   send              any message to another rank
//   exchange          a receive of weights, on the host
//   write, sync       pwrite, fsync
//   close, finalize   the barrier that ends a connection, MPI_Finalize

#include <dlfcn.h>
#include <mpi.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "fault.h"

using namespace tpload::faults;

namespace {

constexpr std::size_t kShortRead = 4096;
constexpr std::size_t kLargerAllocation = 2048;

std::atomic<bool> mpi_has_started = false;

template <class Function>
Function* real(Function& /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

std::array<char, PATH_MAX> path_of(int descriptor) {
  std::array<char, 32> link{};
  std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", descriptor);
  std::array<char, PATH_MAX> path{};
  if (readlink(link.data(), path.data(), path.size() - 1) < 0) path[0] = '\0';
  return path;
}

bool is_source(int descriptor) {
  const std::string_view source = setting("FAULT_SOURCE");
  return !source.empty() && std::string_view(path_of(descriptor).data()).starts_with(source);
}

bool read_fails(int descriptor) {
  return strikes(gettid() == getpid() ? "header" : "read", path_of(descriptor).data());
}

bool is_in_tpload(void* address) {
  Dl_info place{};
  return dladdr(address, &place) != 0 &&
         std::string_view(place.dli_fname).find("libtpload_core") != std::string_view::npos;
}

int failed_with(int code) {
  errno = code;
  return -1;
}

}  // namespace

void* operator new(std::size_t bytes) {
  const bool fails = bytes >= kLargerAllocation && mpi_has_started && strikes("new");
  void* memory = fails ? nullptr : std::malloc(std::max<std::size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

extern "C" {

ssize_t pread(int descriptor, void* buffer, size_t bytes, off_t offset) {
  if (is_source(descriptor)) {
    if (read_fails(descriptor)) return failed_with(EIO);
    if (is_under("short")) bytes = std::min(bytes, kShortRead);
  }
  return real(pread, "pread")(descriptor, buffer, bytes, offset);
}

ssize_t preadv(int descriptor, const iovec* places, int count, off_t offset) {
  if (is_source(descriptor)) {
    if (strikes("scatter", path_of(descriptor).data()) || read_fails(descriptor))
      return failed_with(EIO);
    if (is_under("short")) count = 1;
  }
  return real(preadv, "preadv")(descriptor, places, count, offset);
}

int fstatfs(int descriptor, struct statfs* system) noexcept {
  constexpr int kNfs = 0x6969;
  const int result = real(fstatfs, "fstatfs")(descriptor, system);
  if (has_effect("slow") && is_source(descriptor)) system->f_type = kNfs;
  return result;
}

FILE* fopen64(const char* path, const char* mode) {
  if (std::string_view(path) == "/proc/meminfo") strikes("plan");
  return real(fopen64, "fopen64")(path, mode);
}

void* mmap(void* at, size_t bytes, int access, int flags, int descriptor, off_t offset) noexcept {
  if ((flags & MAP_ANONYMOUS) != 0 && (flags & MAP_FIXED) == 0 &&
      is_in_tpload(__builtin_return_address(0)) && strikes("allocate")) {
    errno = ENOMEM;
    return MAP_FAILED;
  }
  return real(mmap, "mmap")(at, bytes, access, flags, descriptor, offset);
}

ssize_t pwrite(int descriptor, const void* data, size_t bytes, off_t offset) {
  if (strikes("write", path_of(descriptor).data())) return failed_with(ENOSPC);
  return real(pwrite, "pwrite")(descriptor, data, bytes, offset);
}

int fsync(int descriptor) {
  if (strikes("sync", path_of(descriptor).data())) return failed_with(ENOSPC);
  return real(fsync, "fsync")(descriptor);
}

int MPI_Init(int* argc, char*** argv) {
  int given = 0;
  return MPI_Init_thread(argc, argv, MPI_THREAD_SINGLE, &given);
}

int MPI_Init_thread(int* argc, char*** argv, int wanted, int* given) {
  strikes("init");
  const int code = PMPI_Init_thread(argc, argv, wanted, given);
  mpi_has_started = true;
  return code;
}

int MPI_Comm_idup(MPI_Comm parent, MPI_Comm* comm, MPI_Request* request) {
  return strikes("join") ? MPI_ERR_OTHER : PMPI_Comm_idup(parent, comm, request);
}

int MPI_Issend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
               MPI_Request* request) {
  return strikes("send") ? MPI_ERR_OTHER : PMPI_Issend(data, count, type, peer, tag, comm, request);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return strikes("exchange") ? MPI_ERR_OTHER
                             : PMPI_Irecv(data, count, type, peer, tag, comm, request);
}

int MPI_Ibarrier(MPI_Comm comm, MPI_Request* request) {
  strikes("close");
  return PMPI_Ibarrier(comm, request);
}

int MPI_Finalize() {
  strikes("finalize");
  return PMPI_Finalize();
}
}
