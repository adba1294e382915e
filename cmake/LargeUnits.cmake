# Regroups a target's unity build into two units. Much of a unit's time goes to the templates of the
# standard library and of JSON, which are then compiled twice and not once for each folder. Names in
# anonymous namespaces must differ within each half.
function(compile_in_two_units target)
  set(lower_half core store device system formats model schedule engine job)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR}/src ${source})
    string(REGEX REPLACE "/.*" "" folder ${path})
    set(half upper)
    if(folder IN_LIST lower_half)
      set(half lower)
    endif()
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${half})
  endforeach()
endfunction()
