add_sources(tpload_core
  cast.cpp copy.cpp host_device.cpp host_memory.cpp sums.cpp)

# A scaled value is rounded before it is added, as in torch. This also keeps the file out of a unity
# build, where Highway could not compile it once for each target.
set_source_files_properties(sums.cpp TARGET_DIRECTORY tpload_core
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
