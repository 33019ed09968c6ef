# The translator from CUDA to HIP. It is no part of libtaper: the command and the Python module link its objects.
file(GLOB hipify_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB lists CONFIGURE_DEPENDS names/*.txt)
set(generator ${PROJECT_SOURCE_DIR}/tools/generate_hipify_names.py)
set(table ${CMAKE_CURRENT_BINARY_DIR}/hipify_names.inc)
add_custom_command(OUTPUT ${table} COMMAND Python::Interpreter ${generator} ${table} ${lists}
                   DEPENDS ${generator} ${lists} COMMENT "Generating the table of CUDA's names")

add_library(taper_hipify_objects OBJECT ${hipify_sources} ${table})
taper_join(taper_hipify_objects 20 ${hipify_sources})
target_include_directories(taper_hipify_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(taper_hipify_objects PRIVATE taper_internal)

install(FILES ${PROJECT_SOURCE_DIR}/cmake/TaperHipify.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/taper)
