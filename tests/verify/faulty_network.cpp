// Flips a bit in each MPI message of exactly FAULT_MESSAGE_BYTES bytes, as it is sent.

#include <mpi.h>

#include <cstdlib>
#include <string>

extern "C" int MPI_Issend(const void* data, int count, MPI_Datatype type, int peer, int tag,
                          MPI_Comm comm, MPI_Request* request) {
  const char* bytes = std::getenv("FAULT_MESSAGE_BYTES");
  if (bytes != nullptr && count == std::stoi(bytes))
    static_cast<unsigned char*>(const_cast<void*>(data))[count / 2] ^= 1;
  return PMPI_Issend(data, count, type, peer, tag, comm, request);
}
