# taper_add_executable(<name> MODEL <file> [SOURCES <file>...] [MAIN])
#
# One static executable that holds the model, and only the operators that it and the sources need. The sources
# get it from taper::load_embedded(). With MAIN, or with no sources, it has a main() that runs the model.
function(taper_add_executable name)
  cmake_parse_arguments(PARSE_ARGV 1 arg MAIN MODEL SOURCES)
  if(NOT arg_MODEL OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Usage: taper_add_executable(<name> MODEL <file> [SOURCES <file>...] [MAIN])")
  endif()
  if(NOT TARGET taper::static)
    message(FATAL_ERROR "taper_add_executable needs Taper's static library, which a wheel leaves out. "
                        "Build Taper from its source")
  endif()
  cmake_path(ABSOLUTE_PATH arg_MODEL)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${name}_model.cpp)
  add_custom_command(OUTPUT ${generated} COMMAND taper::select --embed ${generated} ${arg_MODEL}
                     DEPENDS taper::select ${arg_MODEL} COMMENT "Selecting the operators of ${name}" VERBATIM)
  add_executable(${name} ${generated} ${arg_SOURCES})
  if(arg_MAIN OR NOT arg_SOURCES)
    target_link_libraries(${name} PRIVATE taper::main)
  endif()
  target_link_libraries(${name} PRIVATE taper::static)
  target_link_options(${name} PRIVATE -static $<$<NOT:$<CONFIG:Debug,RelWithDebInfo>>:-s>)
endfunction()
