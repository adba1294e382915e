# A library of its own, so that nothing else needs MPI to start.
add_library(tpload_mpi SHARED channel.cpp mpi_peers.cpp mpi_runtime.cpp mpi_transport.cpp turn.cpp)
set_target_properties(tpload_mpi PROPERTIES BUILD_RPATH "$ORIGIN")
target_link_libraries(tpload_mpi PUBLIC tpload_core MPI::MPI_CXX)
# Open MPI 4 adds its C++ bindings, which we do not call and version 5 lacks.
target_link_options(tpload_mpi PRIVATE LINKER:--as-needed)
