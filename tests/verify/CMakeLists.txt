# Libraries that the end-to-end tests preload, to make the system fail under tpload.

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/faults)

add_library(faulty_disk MODULE faulty_disk.cpp)
target_link_libraries(faulty_disk PRIVATE ${CMAKE_DL_LIBS})

add_library(faulty_inodes MODULE faulty_inodes.cpp)
target_link_libraries(faulty_inodes PRIVATE ${CMAKE_DL_LIBS})

if(TPLOAD_WITH_MPI)
  add_library(faulty_network MODULE faulty_network.cpp)
  target_link_libraries(faulty_network PRIVATE MPI::MPI_CXX)
endif()
