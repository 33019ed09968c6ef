# The distributed library, and its back ends' plug-ins. All of them are placed beside libtaper.so.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(flight|plugins)/[^/]*$")  # flight/ is part of the command.
add_library(taper_distributed SHARED ${sources})
add_library(taper::distributed ALIAS taper_distributed)
taper_join(taper_distributed 10 ${sources})
target_link_libraries(taper_distributed PUBLIC taper PRIVATE $<BUILD_INTERFACE:taper_internal> Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(taper_distributed PRIVATE -Wl,--version-script=${PROJECT_BINARY_DIR}/src/exports.map ${TAPER_SHARED_FLAGS})
set_target_properties(taper_distributed PROPERTIES EXPORT_NAME distributed INSTALL_RPATH $ORIGIN)
if(NOT SKBUILD)
  set_target_properties(taper_distributed PROPERTIES SOVERSION 1)
endif()
set_source_files_properties(collectives/reduction.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)

foreach(backend ${TAPER_BACKENDS})
  add_library(taper_${backend} MODULE plugins/${backend}.cpp)
  add_dependencies(taper_${backend} taper_generate)
  add_dependencies(taper_distributed taper_${backend})
  target_link_libraries(taper_${backend} PRIVATE taper taper_internal Threads::Threads ${CMAKE_DL_LIBS} ${${backend}_libraries})
  # A cluster's MPI or UCC library is seldom in a system folder, so the plug-in remembers where it was linked from.
  set_target_properties(taper_${backend} PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
endforeach()
