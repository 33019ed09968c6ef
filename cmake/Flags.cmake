# The compiler's and the linker's flags. Each is tried before it is used.
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
include(CheckLinkerFlag)

# Sets `out` to those of the flags that the toolchain takes.
function(taper_supported_flags out)
  set(supported "")
  foreach(flag ${ARGN})
    string(MAKE_C_IDENTIFIER "TAPER_HAS${flag}" has)
    if(flag MATCHES "^-Wl,")
      check_linker_flag(CXX ${flag} ${has})
    else()
      string(REGEX REPLACE "^-Wno-" "-W" tried ${flag})  # GCC takes any -Wno- flag until something else warns.
      if(tried MATCHES "^-f")
        string(APPEND tried " -w")  # Only whether it is known.
      endif()
      check_cxx_compiler_flag(${tried} ${has})
    endif()
    if(${has})
      list(APPEND supported ${flag})
    endif()
  endforeach()
  set(${out} ${supported} PARENT_SCOPE)
endfunction()

set(CMAKE_REQUIRED_QUIET ON)
# Sections let the linker drop the operators that nothing calls.
taper_supported_flags(TAPER_FLAGS -Wall -Wextra -fwrapv -fno-math-errno -fno-semantic-interposition
                      -ffunction-sections -fdata-sections)
if(NOT -fwrapv IN_LIST TAPER_FLAGS)
  message(FATAL_ERROR "The compiler lacks -fwrapv, which makes integer tensors wrap around as PyTorch's do")
endif()
# Clang 19 warns inside libstdc++ 12's stable_sort.
check_cxx_source_compiles([[
  #pragma GCC diagnostic error "-Wdeprecated-declarations"
  #include <algorithm>
  int main(int count, char** words) { std::stable_sort(words, words + count); }
]] TAPER_SORTS_QUIETLY)
if(NOT TAPER_SORTS_QUIETLY)
  list(APPEND TAPER_FLAGS -Wno-deprecated-declarations)
endif()
taper_supported_flags(TAPER_UNITY_FLAGS -Wno-subobject-linkage)  # GCC takes the joined files for headers.
taper_supported_flags(TAPER_DROP_UNUSED -Wl,--gc-sections)
# nodelete: the pool's threads run the library's code until the process ends.
taper_supported_flags(TAPER_SHARED_FLAGS -Wl,-Bsymbolic-functions -Wl,-z,nodelete -Wl,--no-undefined
                      -Wl,--gc-sections)
