# Builds everything under sanitizers. Their runtime is a shared library, so that Python can preload it.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang OR NOT TAPER_SANITIZE MATCHES "^(address|thread)$")
  message(FATAL_ERROR "TAPER_SANITIZE needs Clang, and must be address or thread")
endif()

set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -fno-omit-frame-pointer -Wno-deprecated-declarations")
set(sanitizers -fsanitize=${TAPER_SANITIZE})
if(TAPER_SANITIZE STREQUAL address)
  # A float that an integer cannot hold converts as the CPU has it, as in PyTorch. The null pointer of an empty
  # tensor may have an offset.
  list(APPEND sanitizers -fsanitize=undefined -fno-sanitize=float-cast-overflow,pointer-overflow,vptr,function)
  add_compile_options(-fno-sanitize-recover=all)
  add_compile_definitions(TAPER_EXACT_BLOCKS _GLIBCXX_ASSERTIONS)
endif()
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-resource-dir OUTPUT_VARIABLE resources
                OUTPUT_STRIP_TRAILING_WHITESPACE)
add_compile_options(${sanitizers})
add_link_options(${sanitizers} -shared-libsan -Wl,-rpath,${resources}/lib/linux)
