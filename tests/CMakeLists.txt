find_package(GTest REQUIRED)

add_subdirectory(mpi)
add_subdirectory(stand_in)
