# Sets `result` to a C++ initialiser, {"name", "text"}, for each JSON file of a folder.
function(json_entries result folder)
  set(entries "")
  file(GLOB paths CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.json)
  foreach(path IN LISTS paths)
    cmake_path(GET path STEM name)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    string(APPEND entries "      {\"${name}\", R\"json(${text})json\"},\n")
  endforeach()
  set(${result} "${entries}" PARENT_SCOPE)
endfunction()

# Writes the architectures and the settings' tables into a C++ source, so that the library needs no
# files beside it.
function(embed_configs output)
  json_entries(architectures configs)
  json_entries(described configs/described)
  json_entries(tables configs/settings)
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
#include "model/builtin.h"

namespace tpload {

const std::vector<BuiltinArchitecture>& builtin_architectures() {
  static const std::vector<BuiltinArchitecture> all{
@architectures@@described@  };
  return all;
}

const std::map<std::string_view, std::string_view>& builtin_settings_tables() {
  static const std::map<std::string_view, std::string_view> all{
@tables@  };
  return all;
}

}  // namespace tpload
]])
endfunction()
