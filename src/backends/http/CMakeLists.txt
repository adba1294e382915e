if(NOT TPLOAD_WITH_HTTP)
  return()
endif()
find_package(CURL 7.75 QUIET)
find_package(pugixml QUIET)
if(NOT CURL_FOUND OR NOT pugixml_FOUND)
  set(lack "libcurl and pugixml were not both found (libcurl4-openssl-dev, libpugixml-dev)")
  if(NOT TPLOAD_WITH_HTTP STREQUAL AUTO)
    message(FATAL_ERROR "${lack}: install them, or pass -DTPLOAD_WITH_HTTP=OFF, which pip takes in "
                        "CMAKE_ARGS")
  endif()
  message(STATUS "Building without s3://, https:// and hf://: ${lack}")
  return()
endif()

# A library of its own, so that local loads neither need libcurl nor wait for it.
add_library(tpload_http SHARED
  client.cpp hub_store.cpp remote_file.cpp remote_store.cpp remote_stores.cpp reply.cpp
  retries.cpp url.cpp web_store.cpp
  s3/aws_credentials.cpp s3/aws_settings.cpp s3/s3_store.cpp)
set_target_properties(tpload_http PROPERTIES BUILD_RPATH "$ORIGIN" UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(tpload_http PRIVATE tpload_core CURL::libcurl pugixml::pugixml)

# A wheel brings pugixml. libcurl stays the host's, with its certificates and its security updates.
if(TARGET pugixml::shared)
  install(IMPORTED_RUNTIME_ARTIFACTS pugixml::shared LIBRARY DESTINATION lib COMPONENT python EXCLUDE_FROM_ALL)
endif()
