find_package(GTest REQUIRED)

add_subdirectory(mpi)
foreach(folder unit faults planning verify api stand_in)
  add_subdirectory(${folder})
endforeach()
