add_library(spy MODULE spy.cpp)
target_link_libraries(spy PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(spy PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/cluster)
