# Measures one rank of a large job, for tests/e2e/schedule/test_scale.py and bench/planning.py.
add_executable(one_rank one_rank.cpp meter.cpp)
target_link_libraries(one_rank PRIVATE tpload_core)
