# Translates CUDA to HIP while a project is configured, with the functions of hipify_torch. find_package(taper)
# includes this file, and it also works alone. TAPER_HIPIFY_COMMAND may name `taper` or `taper-hipify`.
include_guard(GLOBAL)

#   hipify(CUDA_SOURCE_DIR <folder> [HIP_SOURCE_DIR <folder>] [HEADER_INCLUDE_DIR <folder>...]
#          [IGNORES <glob>...] [CUSTOM_MAP_FILE <file>] [OPTIONS <flag of taper hipify>...])
#   hipify(CONFIG_FILE <file> [OPTIONS <flag>...])
#
# Relative paths are in the current source folder. A change to a source makes the project configure again.
function(hipify)
  cmake_parse_arguments(PARSE_ARGV 0 arg "V2" "CUDA_SOURCE_DIR;HIP_SOURCE_DIR;CONFIG_FILE;CUSTOM_MAP_FILE"
                        "HEADER_INCLUDE_DIR;IGNORES;OPTIONS")
  if(arg_UNPARSED_ARGUMENTS OR NOT (arg_CUDA_SOURCE_DIR OR arg_CONFIG_FILE))
    message(FATAL_ERROR "hipify() needs CUDA_SOURCE_DIR or CONFIG_FILE, and only its own keywords, but got: ${ARGV}")
  endif()
  # Installed, this file is in lib/cmake/taper, or one folder deeper.
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  find_program(TAPER_HIPIFY_COMMAND NAMES taper taper-hipify NAMES_PER_DIR HINTS ${here}/../../../bin ${here}/../../../../bin
               NO_CMAKE_FIND_ROOT_PATH REQUIRED)
  set(command "${TAPER_HIPIFY_COMMAND}")
  if(NOT command MATCHES "taper-hipify$")
    list(APPEND command hipify)
  endif()

  foreach(path CUDA_SOURCE_DIR HIP_SOURCE_DIR CONFIG_FILE CUSTOM_MAP_FILE)
    if(arg_${path})
      get_filename_component(arg_${path} "${arg_${path}}" ABSOLUTE)
    endif()
  endforeach()
  if(arg_CONFIG_FILE)
    list(APPEND command --config-json "${arg_CONFIG_FILE}")
  else()
    list(APPEND command --project-directory "${arg_CUDA_SOURCE_DIR}")
    if(arg_HIP_SOURCE_DIR)
      list(APPEND command --output-directory "${arg_HIP_SOURCE_DIR}")
    endif()
  endif()
  if(arg_CUSTOM_MAP_FILE)
    list(APPEND command --custom-map-json "${arg_CUSTOM_MAP_FILE}")
  endif()
  list(TRANSFORM arg_HEADER_INCLUDE_DIR PREPEND --header-include-dirs=)
  list(TRANSFORM arg_IGNORES PREPEND --ignores=)
  execute_process(COMMAND ${command} ${arg_HEADER_INCLUDE_DIR} ${arg_IGNORES} ${arg_OPTIONS} --json
                          --dump-dict-file "${CMAKE_BINARY_DIR}/hipify_output_dict_dump.txt"
                  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" OUTPUT_VARIABLE report RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "hipify() failed (${status}), for the reason above")
  endif()

  # The report gives each file these three first. string(JSON) would parse all of it again for each.
  set(text [["(([^"\\]|\\.)*)"]])
  string(REGEX MATCHALL "\"source\": ${text}, \"original\": ${text}, \"output\": ${text}" entries "${report}")
  set(watched ${arg_CONFIG_FILE} ${arg_CUSTOM_MAP_FILE})
  foreach(entry IN LISTS entries)
    foreach(key source original output)
      string(JSON ${key} GET "{${entry}}" ${key})
    endforeach()
    set_property(GLOBAL PROPERTY "TAPER_HIPIFIED ${source}" "${output}")
    set_property(GLOBAL PROPERTY "TAPER_HIPIFIED ${original}" "${output}")
    list(APPEND watched "${original}")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${watched})
endfunction()

#   get_hipified_list("<source>;..." <variable>)
#
# Sets the variable to the absolute paths of the files to compile. A source that no hipify() met stays.
function(get_hipified_list sources variable)
  set(outputs "")
  foreach(source IN LISTS sources)
    set(output "")
    if(NOT source MATCHES "^\\$<")
      get_filename_component(source "${source}" ABSOLUTE)
      get_property(output GLOBAL PROPERTY "TAPER_HIPIFIED ${source}")
    endif()
    if(NOT output)
      set(output "${source}")
    endif()
    list(APPEND outputs "${output}")
  endforeach()
  set(${variable} "${outputs}" PARENT_SCOPE)
endfunction()
