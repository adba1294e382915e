#include "job/mpi_runtime.h"

#include <array>
#include <utility>

#include "backends/mpi/channel.h"
#include "backends/mpi/mpi_peers.h"

namespace tpload {
namespace {

class LinkedMpi final : public MpiRuntime {
 public:
  std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    check_mpi(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
    const std::string_view whole = text.data();
    return std::string(whole.substr(0, whole.find_first_of(",\n")));
  }

  std::unique_ptr<Peers> connect_world(double timeout_seconds) override {
    // It also keeps two threads from starting MPI.
    auto turn = std::make_unique<Turn>(MPI_COMM_WORLD, timeout_seconds);
    int initialized = 0;
    check_mpi(MPI_Initialized(&initialized), "MPI_Initialized");
    if (initialized == 0) {
      int level = 0;
      check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level), "MPI_Init_thread");
      started_here_ = true;
    }
    return connect_mpi(std::move(turn), timeout_seconds);
  }

  void finalize() noexcept override {
    if (!mpi_peer_was_lost()) finalize_regardless();
  }

  void finalize_regardless() noexcept override {
    if (!std::exchange(started_here_, false)) return;
    int finalized = 0;
    if (MPI_Finalized(&finalized) == MPI_SUCCESS && finalized == 0) MPI_Finalize();
  }

 private:
  bool started_here_ = false;
};

}  // namespace
}  // namespace tpload

tpload::MpiRuntime* tpload_mpi_runtime() {
  static tpload::LinkedMpi runtime;
  return &runtime;
}
