find_package(GTest REQUIRED)

add_subdirectory(cluster)
add_subdirectory(mpi)
foreach(folder unit scale faults verify api stand_in)
  add_subdirectory(${folder})
endforeach()
