add_sources(tpload_core
  job.cpp job_storage.cpp launcher.cpp runtimes.cpp watch.cpp)
