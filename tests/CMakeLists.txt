# The C++ tests. They run once for each instruction set that the machine has.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(taper_tests ${test_sources})
target_link_libraries(taper_tests PRIVATE taper taper_internal GTest::gtest_main)
target_compile_definitions(taper_tests PRIVATE "DIGITS_MODEL=\"${PROJECT_SOURCE_DIR}/examples/digits/digits.pt2\"")

file(READ /proc/cpuinfo cpu_flags)
foreach(isa ${TAPER_ISAS})
  string(REPLACE avx512 avx512bw flag ${isa})
  if(isa MATCHES "baseline|neon" OR cpu_flags MATCHES " ${flag}")
    add_test(NAME ${isa} COMMAND taper_tests --gtest_brief=1)
    set_tests_properties(${isa} PROPERTIES ENVIRONMENT TAPER_ISA=${isa} TIMEOUT 1800)
  endif()
endforeach()
