add_library(read_faults MODULE read_faults.cpp)
target_link_libraries(read_faults PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(read_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/faults)
