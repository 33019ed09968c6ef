# Finds what the build needs. All of it but zlib is used as headers, so the library needs nothing on its
# host beyond the base system.
set(missing "")
set(TAPER_DEPENDENCY_INCLUDES "")

macro(taper_find_header header package)
  string(MAKE_C_IDENTIFIER "TAPER_INCLUDE_${package}" variable)
  find_path(${variable} ${header})
  if(${variable})
    list(APPEND TAPER_DEPENDENCY_INCLUDES ${${variable}})
  else()
    list(APPEND missing ${package})
  endif()
endmacro()

taper_find_header(hwy/highway.h libhwy-dev)
taper_find_header(fmt/format.h libfmt-dev)
taper_find_header(rapidjson/document.h rapidjson-dev)
taper_find_header(CLI/CLI.hpp libcli11-dev)
taper_find_header(kissfft/kissfft.hh libkissfft-dev)
taper_find_header(boost/math/special_functions/bessel.hpp libboost-dev)
taper_find_header(flatbuffers/flatbuffers.h libflatbuffers-dev)
taper_find_header(protozero/pbf_writer.hpp libprotozero-dev)
find_program(TAPER_FLATC flatc)
if(NOT TAPER_FLATC)
  list(APPEND missing flatbuffers-compiler)
endif()

# Clang 19 rejects a template that RapidJSON 1.1 never uses.
taper_supported_flags(TAPER_RAPIDJSON_OPTIONS -fdelayed-template-parsing -Wno-delayed-template-parsing-in-cxx20)

find_package(ZLIB)
if(NOT ZLIB_FOUND)
  list(APPEND missing zlib1g-dev)
endif()
find_package(Threads REQUIRED)

if(TAPER_PYTHON)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS NumPy)
else()
  find_package(Python 3.9 COMPONENTS Interpreter)  # Runs the operator generator.
endif()
if(NOT Python_FOUND)
  list(APPEND missing python3-dev)
endif()
if(TAPER_TESTS)
  find_package(GTest)
  if(NOT GTest_FOUND)
    list(APPEND missing libgtest-dev)
  endif()
endif()

if(missing)
  list(REMOVE_DUPLICATES missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "Some dependencies are missing. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install ${missing}\n")
endif()
