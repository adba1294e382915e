# Writes the architecture files into a C++ source, so that the library needs no files beside it.
function(embed_architectures output)
  set(entries "")
  file(GLOB paths CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/configs/*.json)
  foreach(path IN LISTS paths)
    cmake_path(GET path STEM name)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    string(APPEND entries "      {\"${name}\", R\"json(${text})json\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
#include "model/builtin.h"

namespace tpload {

const std::vector<BuiltinArchitecture>& builtin_architectures() {
  static const std::vector<BuiltinArchitecture> all{
@entries@  };
  return all;
}

}  // namespace tpload
]])
endfunction()
