# The GPU library. It lies beside libtaper.so, which opens it when a GPU is first named, and it opens the
# drivers in its turn. So it needs nothing more to build than the rest.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src)

add_library(taper_gpu SHARED)
add_library(taper::gpu ALIAS taper_gpu)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(taper_gpu PRIVATE ${sources})
taper_join(taper_gpu 8 ${sources})
target_link_libraries(taper_gpu PUBLIC taper PRIVATE $<BUILD_INTERFACE:taper_internal> ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(taper_gpu PRIVATE -Wl,--version-script=${PROJECT_BINARY_DIR}/src/exports.map ${TAPER_SHARED_FLAGS})
set_target_properties(taper_gpu PROPERTIES EXPORT_NAME gpu INSTALL_RPATH $ORIGIN)
install(TARGETS taper_gpu EXPORT taper)
