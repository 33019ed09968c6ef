# The text library. It lies beside libtaper.so, which does not need it.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/server/[^/]*$")
add_library(taper_text SHARED ${sources})
add_library(taper::text ALIAS taper_text)
taper_join(taper_text 5 ${sources})
set_source_files_properties(execution/pages.cpp execution/paged_attention.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                            COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)
target_link_libraries(taper_text PUBLIC taper PRIVATE $<BUILD_INTERFACE:taper_internal> ${TAPER_PCRE2} ${TAPER_UTF8PROC}
                      Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(taper_text PRIVATE -Wl,--version-script=${PROJECT_BINARY_DIR}/src/exports.map ${TAPER_SHARED_FLAGS})
set_target_properties(taper_text PROPERTIES EXPORT_NAME text INSTALL_RPATH $ORIGIN)
if(NOT SKBUILD)
  set_target_properties(taper_text PROPERTIES SOVERSION 1)
endif()
install(TARGETS taper_text EXPORT taper)

include(server/Server.cmake OPTIONAL)
