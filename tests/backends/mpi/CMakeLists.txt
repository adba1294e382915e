if(NOT TARGET tpload_mpi)
  return()
endif()

# Optimising these would take longer than running them.
add_compile_options(-O0)

add_library(tpload_mpi_test_main STATIC test_main.cpp)
target_link_libraries(tpload_mpi_test_main PUBLIC tpload_mpi GTest::gmock GTest::gtest)

# Runs an executable that links tpload_mpi_test_main on `ranks` ranks.
function(add_mpi_test name target ranks)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
                                ${MPIEXEC_PREFLAGS} $<TARGET_FILE:${target}>)
  set(environment
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1                     # Open MPI 4
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)   # Open MPI 5
  set_tests_properties(${name} PROPERTIES TIMEOUT 120 ENVIRONMENT "${environment}")
endfunction()

add_executable(mpi_tests peers_test.cpp)
target_link_libraries(mpi_tests PRIVATE tpload_mpi_test_main)
add_mpi_test(mpi_peers mpi_tests 3)

add_executable(mpi_thread_tests turn_test.cpp)
target_link_libraries(mpi_thread_tests PRIVATE tpload_mpi_test_main)
add_mpi_test(mpi_threads mpi_thread_tests 3)
set_property(TEST mpi_threads APPEND PROPERTY ENVIRONMENT TPLOAD_TEST_THREADS=1)
