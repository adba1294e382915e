# What the C++ and the Python library share. It needs neither LibTorch nor MPI.
add_sources(tpload_core
  fitting.cpp
  matching.cpp
  model_layout.cpp
  save_weights.cpp
  slot.cpp
  stored_names.cpp
  weights.cpp
  wishes.cpp
)

if(TPLOAD_WITH_TORCH AND TPLOAD_WITH_MPI)
  add_library(tpload SHARED tpload.cpp)
  add_library(tpload::tpload ALIAS tpload)
  target_link_libraries(tpload PUBLIC tpload_core LibTorch::LibTorch MPI::MPI_CXX PRIVATE tpload_mpi)
endif()

option(TPLOAD_WITH_PYTHON "Build the Python package's extension, if Python's headers are found" ON)
if(TPLOAD_WITH_TORCH AND TPLOAD_WITH_PYTHON)
  add_subdirectory(python)
endif()

include(InstallRules)
