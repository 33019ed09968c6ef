# The translator's tests are the Python files in this folder. Its fuzz target is in tests/fuzz.
target_sources(taper_fuzz_targets PRIVATE ../fuzz/hipify_target.cpp)
target_link_libraries(taper_tests PRIVATE taper_hipify_objects)
if(TARGET taper_fuzz)
  target_link_libraries(taper_fuzz PRIVATE taper_hipify_objects)
endif()
