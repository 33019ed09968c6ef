# The translator from CUDA to HIP. It is no part of libtaper: the command and the Python module link its objects.
file(GLOB_RECURSE hipify_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB lists CONFIGURE_DEPENDS names/*.txt)
set(generator ${PROJECT_SOURCE_DIR}/tools/generate_hipify_names.py)
set(table ${CMAKE_CURRENT_BINARY_DIR}/hipify_names.inc)
add_custom_command(OUTPUT ${table} COMMAND Python::Interpreter ${generator} ${table} ${lists}
                   DEPENDS ${generator} ${lists} COMMENT "Generating the table of CUDA's names")

add_library(taper_hipify_objects OBJECT ${hipify_sources} ${table})
taper_join(taper_hipify_objects 20 ${hipify_sources})
target_include_directories(taper_hipify_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(taper_hipify_objects PRIVATE taper_internal)
if(TAPER_SANITIZE STREQUAL address)
  target_compile_options(taper_hipify_objects PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize-coverage=stack-depth)
endif()

# taper::hipify has those objects and the base layer's. It leaves out command/, which alone needs JSON.
add_library(taper_hipify STATIC
            "$<FILTER:$<TARGET_OBJECTS:taper_hipify_objects>,EXCLUDE,/(command/|unity_src_hipify_command)[^/]*$>"
            "$<FILTER:$<TARGET_OBJECTS:taper_objects>,INCLUDE,/(base/|base/platform/|unity_src_base)[^/]*$>")
target_compile_features(taper_hipify PUBLIC cxx_std_20)
target_include_directories(taper_hipify PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(taper_hipify INTERFACE deflate z pthread ${CMAKE_DL_LIBS})
set_target_properties(taper_hipify PROPERTIES EXPORT_NAME hipify LINKER_LANGUAGE CXX)
add_library(taper::hipify ALIAS taper_hipify)

# The command alone, for users who want nothing else built.
set(alone ${base_sources} ../formats/containers/json.cpp ../formats/containers/json_writer.cpp
    ../cli/report.cpp ../cli/hipify.cpp)
add_executable(taper-hipify EXCLUDE_FROM_ALL ${alone})
taper_join(taper-hipify 20 ${base_sources})
set_source_files_properties(../formats/containers/json.cpp PROPERTIES COMPILE_OPTIONS "${TAPER_RAPIDJSON_OPTIONS}")
set_source_files_properties(../cli/hipify.cpp PROPERTIES COMPILE_DEFINITIONS TAPER_HIPIFY_ALONE)
target_link_libraries(taper-hipify PRIVATE taper_hipify_objects taper_internal ${TAPER_LIBDEFLATE} ZLIB::ZLIB
                      Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(taper-hipify PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin EXPORT_COMPILE_COMMANDS OFF)

install(FILES ${PROJECT_SOURCE_DIR}/cmake/TaperHipify.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/taper)
if(NOT SKBUILD)
  install(TARGETS taper_hipify EXPORT taper)
endif()
