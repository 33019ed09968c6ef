cmake_minimum_required(VERSION 3.22)
project(taper VERSION 0.1.0 LANGUAGES C CXX DESCRIPTION "Runs and trains models exported by PyTorch, without PyTorch")

option(TAPER_PYTHON "Build the Python module" OFF)
option(TAPER_EXAMPLES "Build the C++ examples" ON)
option(TAPER_TESTS "Build the C++ tests" OFF)
option(TAPER_WERROR "Treat warnings as errors" OFF)
option(TAPER_UNITY "Compile several files at a time" ON)
set(TAPER_SANITIZE "" CACHE STRING "With Clang: address, which includes undefined behaviour, or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# Only the kernels gain from -O3, and they ask for it.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
if(TAPER_SANITIZE)
  include(cmake/Sanitizers.cmake)
endif()

# What every target of this project is compiled with.
set(TAPER_GENERATED ${PROJECT_BINARY_DIR}/generated)
add_library(taper_internal INTERFACE)
target_include_directories(taper_internal INTERFACE include src ${TAPER_GENERATED})
target_include_directories(taper_internal SYSTEM INTERFACE ${TAPER_DEPENDENCY_INCLUDES})
target_compile_definitions(taper_internal INTERFACE FMT_HEADER_ONLY)
# -fwrapv: integer tensors wrap around on overflow, as PyTorch's do.
target_compile_options(taper_internal INTERFACE -Wall -Wextra -fwrapv -fno-math-errno
                       -fno-semantic-interposition $<$<BOOL:${TAPER_WERROR}>:-Werror>)

# Parsing headers is most of a small file's cost, so a folder's files are compiled `count` at a time. Their
# private names must therefore differ. A file with flags of its own stays alone.
function(taper_join target count)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TAPER_UNITY} UNITY_BUILD_MODE GROUP)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)  # It takes them for headers.
  set(index 0)
  foreach(source ${ARGN})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    math(EXPR group "${index} / ${count}")
    math(EXPR index "${index} + 1")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}${group})
  endforeach()
endfunction()

add_subdirectory(src)
if(TAPER_EXAMPLES)
  add_subdirectory(examples)
endif()
if(TAPER_PYTHON)
  add_subdirectory(python)
endif()
if(TAPER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/Install.cmake)

list(JOIN TAPER_ISAS ", " isas)
message(STATUS "Taper ${PROJECT_VERSION}, ${CMAKE_BUILD_TYPE}")
message(STATUS "  Compiler:         ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
message(STATUS "  Instruction sets: ${isas} (chosen at run time)")
message(STATUS "  Python module:    ${TAPER_PYTHON}")
message(STATUS "  C++ tests:        ${TAPER_TESTS}")
