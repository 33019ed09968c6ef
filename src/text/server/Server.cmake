# The server, which is a part of the command. It needs only Boost.Beast's headers, so the command still runs on a
# host that has nothing but the base system.
file(GLOB server_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
add_library(taper_server OBJECT ${server_sources} ../base/platform/heap_linux.cpp ../base/platform/sockets_linux.cpp)
add_dependencies(taper_server taper_generate)
target_link_libraries(taper_server PRIVATE taper_internal PUBLIC Threads::Threads)
list(FILTER server_sources EXCLUDE REGEX "/http_parser\\.cpp$")  # Only this file pays for Beast's headers.
taper_join(taper_server 5 ${server_sources})
