# Preloaded into every rank by tests/e2e/support/faults.py; fault.h has its settings.
if(NOT TPLOAD_WITH_MPI)
  return()
endif()
add_library(injected_fault MODULE fault.cpp points.cpp)
target_link_libraries(injected_fault PRIVATE MPI::MPI_CXX ${CMAKE_DL_LIBS})
set_target_properties(injected_fault PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/faults)
