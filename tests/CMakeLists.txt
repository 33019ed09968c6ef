# The C++ tests.
add_library(taper_testing INTERFACE)
target_link_libraries(taper_testing INTERFACE taper taper_internal GTest::gtest_main)
target_include_directories(taper_testing INTERFACE .)
target_sources(taper_testing INTERFACE support/verify_graphs.cpp)
target_compile_definitions(taper_testing INTERFACE "DIGITS_MODEL=\"${PROJECT_SOURCE_DIR}/examples/digits/digits.pt2\""
                           "TEST_DATA=\"${CMAKE_CURRENT_SOURCE_DIR}/data/\""
                           "FUZZ_FINDINGS=\"${CMAKE_CURRENT_SOURCE_DIR}/fuzz/findings.txt\"")

# Every build compiles the fuzzers, so that they keep up with the library. Only one links them.
add_library(taper_fuzz_targets STATIC fuzz/targets.cpp fuzz/running_targets.cpp fuzz/main.cpp)
taper_join(taper_fuzz_targets 2 fuzz/targets.cpp fuzz/running_targets.cpp)
target_link_libraries(taper_fuzz_targets PUBLIC taper taper_internal)
if(TAPER_TEXT)
  target_sources(taper_fuzz_targets PRIVATE fuzz/chat_template_target.cpp fuzz/tokenizer_target.cpp)
  target_compile_definitions(taper_fuzz_targets PRIVATE TAPER_FUZZ_TEXT)
  target_link_libraries(taper_fuzz_targets PUBLIC taper_text)
endif()
if(TAPER_SANITIZE STREQUAL address)
  add_executable(taper_fuzz $<TARGET_OBJECTS:taper_fuzz_targets>)
  # Clang would put the C++ library before the sanitizers' runtime, which must come first.
  target_link_libraries(taper_fuzz PRIVATE taper $<TARGET_NAME_IF_EXISTS:taper_text> -fsanitize=fuzzer -nostdlib++ stdc++)
endif()

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER test_sources EXCLUDE REGEX "/(gpu_test.cpp|text/[^/]*)$")
add_executable(taper_tests ${test_sources} support/amx_stand_in.cpp support/graph_text.cpp support/pass_testing.cpp)
set_target_properties(taper_tests PROPERTIES UNITY_BUILD ${TAPER_UNITY} UNITY_BUILD_BATCH_SIZE 5)
target_link_libraries(taper_tests PRIVATE taper_testing taper_fuzz_targets)
if(TAPER_TEXT)
  file(GLOB text_sources CONFIGURE_DEPENDS text/*_test.cpp)
  if(text_sources)
    add_executable(text_tests ${text_sources})
    target_link_libraries(text_tests PRIVATE taper_testing taper_text)
    add_test(NAME text COMMAND text_tests --gtest_brief=1)
  endif()
endif()

# Those of a host run once, and the others for each instruction set that the machine has.
add_test(NAME host COMMAND taper_tests --gtest_brief=1 --gtest_filter=Host.*)
file(READ /proc/cpuinfo cpu_flags)
foreach(isa ${TAPER_ISAS})
  string(REPLACE avx512 avx512bw flag ${isa})
  if(isa MATCHES "baseline|neon" OR cpu_flags MATCHES " ${flag}")
    add_test(NAME ${isa} COMMAND taper_tests --gtest_brief=1 --gtest_filter=-Host.*)
    set_tests_properties(${isa} PROPERTIES ENVIRONMENT TAPER_ISA=${isa})
    if(isa MATCHES "avx")  # Whatever this CPU is, both matmul kernels are tested.
      foreach(paired 0 1)
        add_test(NAME ${isa}_paired_${paired} COMMAND taper_tests --gtest_brief=1 --gtest_filter=PairedKernel.*:MicroKernels.*)
        set_tests_properties(${isa}_paired_${paired} PROPERTIES ENVIRONMENT "TAPER_ISA=${isa};TAPER_PAIRED_MATMUL=${paired}")
      endforeach()
    endif()
  endif()
endforeach()

add_subdirectory(hipify)

# The GPU tests are a program of their own, and are left out of sanitized builds because PoCL leaks.
if(TAPER_GPU AND NOT TAPER_SANITIZE)
  add_executable(gpu_tests backends/gpu/gpu_test.cpp)
  target_link_libraries(gpu_tests PRIVATE taper_testing taper_gpu)
  add_test(NAME gpu COMMAND gpu_tests --gtest_brief=1)
endif()

if(TAPER_DISTRIBUTED)
  add_executable(ranks distributed/ranks.cpp)
  target_link_libraries(ranks PRIVATE taper_testing taper_distributed)
endif()

if(NOT TAPER_SANITIZE)
  add_executable(failing_allocations capi/failing_allocations.cpp)
  target_link_libraries(failing_allocations PRIVATE taper_testing)
  add_test(NAME failing_allocations COMMAND failing_allocations --gtest_brief=1)
  # It repeats its work once for each allocation, and the verifier makes many that a real run does not.
  set_tests_properties(failing_allocations PROPERTIES ENVIRONMENT "TAPER_NUM_THREADS=1;TAPER_VERIFY_GRAPHS=0")
endif()
