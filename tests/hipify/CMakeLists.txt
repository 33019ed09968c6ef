# The translator's tests are in tests/python, and its properties in tests/fuzz.
target_sources(taper_fuzz_targets PRIVATE $<TARGET_OBJECTS:taper_hipify_objects>)
