# The libraries and the commands.
set(layers base core ops autograd graph transforms compiler formats runtime quantization nn lora profiler capi)
foreach(layer ${layers})
  file(GLOB_RECURSE ${layer}_sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  # Only the command has the monitor, sockets, signal handlers and the heap's settings.
  list(FILTER ${layer}_sources EXCLUDE REGEX "/(profiler/monitor/|platform/(sockets|console|heap)_)[^/]*$")
  list(APPEND sources ${${layer}_sources})
endforeach()
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS backends/cpu/kernels/*.cpp)
file(GLOB cpu_backend_sources CONFIGURE_DEPENDS backends/cpu/*.cpp backends/cpu/lowering/*.cpp)
file(GLOB fake_backend_sources CONFIGURE_DEPENDS backends/fake/*.cpp)
list(APPEND sources ${cpu_sources} ${cpu_backend_sources} ${fake_backend_sources})
set_source_files_properties(${cpu_sources} core/random.cpp ops/aten/linalg/matmul.cpp ops/aten/creation/random.cpp runtime/weights/residue.cpp PROPERTIES COMPILE_OPTIONS
                            $<$<NOT:$<CONFIG:Debug>>:$<IF:$<CONFIG:MinSizeRel>,-O2,-O3>>)
# A small build keeps only the kernels fast. These are for the types and functions that models seldom use.
set_source_files_properties(backends/cpu/kernels/pointwise/pointwise_ops.cpp ops/aten/linalg/matmul.cpp PROPERTIES COMPILE_OPTIONS
                            $<$<NOT:$<CONFIG:Debug,MinSizeRel>>:-O3>)

list(APPEND ops_sources ${CMAKE_CURRENT_SOURCE_DIR}/ops/aten/variants.txt)
# The stamp is the rule's output, so that an edit that changes no schema recompiles one file.
set(generated_sources ${TAPER_GENERATED}/op_functions.cpp ${TAPER_GENERATED}/op_table.cpp)
add_custom_command(
  OUTPUT ${TAPER_GENERATED}/stamp
  BYPRODUCTS ${generated_sources} ${TAPER_GENERATED}/op_list.cpp ${TAPER_GENERATED}/op_args.h ${TAPER_GENERATED}/taper/ops.h
             ${TAPER_GENERATED}/op_nodes.h ${TAPER_GENERATED}/taper/tensor_methods.inc ${TAPER_GENERATED}/_operators.pyi
  COMMAND Python::Interpreter -B ${PROJECT_SOURCE_DIR}/tools/generate_ops.py ${TAPER_GENERATED} ${ops_sources}
  COMMAND ${CMAKE_COMMAND} -E touch ${TAPER_GENERATED}/stamp
  DEPENDS ${PROJECT_SOURCE_DIR}/tools/generate_ops.py ${PROJECT_SOURCE_DIR}/tools/op_schemas.py ${ops_sources}
  COMMENT "Generating the operator table")
add_custom_command(
  OUTPUT ${TAPER_GENERATED}/program_generated.h
  COMMAND ${TAPER_FLATC} --cpp --cpp-std c++17 --scoped-enums -o ${TAPER_GENERATED} ${CMAKE_CURRENT_SOURCE_DIR}/formats/packed/program.fbs
  DEPENDS formats/packed/program.fbs
  COMMENT "Generating the .taper schema")
add_custom_target(taper_generate DEPENDS ${TAPER_GENERATED}/stamp ${TAPER_GENERATED}/program_generated.h)

# The profile's page is compiled in as text.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS profiler/report/page.html profiler/report/page.js)
file(READ profiler/report/page.html page_html)
file(READ profiler/report/page.js page_js)
file(CONFIGURE OUTPUT ${TAPER_GENERATED}/page.inc @ONLY CONTENT [[
constexpr std::string_view kPage = R"page(@page_html@)page", kScript = R"page(@page_js@)page";
]])

# All of the library but the list of its operators. Every kind of library is linked from these objects.
add_library(taper_objects OBJECT ${sources} ${generated_sources})
add_library(taper_all_operators OBJECT ${TAPER_GENERATED}/op_list.cpp)
foreach(target taper_objects taper_all_operators)
  add_dependencies(${target} taper_generate)
  target_link_libraries(${target} PRIVATE taper_internal)
endforeach()
taper_join(taper_objects 4 ${ops_sources})  # Few, so that an edited operator is soon rebuilt.
list(REMOVE_ITEM layers ops)
foreach(layer ${layers} cpu_backend)
  taper_join(taper_objects 9 ${${layer}_sources})
endforeach()
set_source_files_properties(formats/containers/json.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS
                            "${TAPER_RAPIDJSON_OPTIONS}")
# A static executable has its own definition of this one's function.
set_source_files_properties(base/platform/load_library_posix.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(runtime/build_info.cpp PROPERTIES COMPILE_DEFINITIONS
  "TAPER_VERSION=\"${PROJECT_VERSION}\";TAPER_COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\"")
if(TAPER_SANITIZE STREQUAL address)  # The fuzzers' coverage. It leaves out the SIMD loops, which it would slow most.
  target_compile_options(taper_objects PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize-coverage=stack-depth)
endif()
set(objects $<TARGET_OBJECTS:taper_objects>)

# backends/cpu/simd is compiled once for each instruction set.
file(GLOB simd_sources CONFIGURE_DEPENDS backends/cpu/simd/*.cpp)
foreach(isa ${TAPER_ISAS})
  add_library(taper_${isa} OBJECT ${simd_sources})
  target_link_libraries(taper_${isa} PRIVATE taper_internal)
  target_compile_options(taper_${isa} PRIVATE $<$<CONFIG:MinSizeRel>:-O2>)
  target_compile_definitions(taper_${isa} PRIVATE TAPER_ISA=${isa} HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES)
  # Only Highway's headers are used. In debug and sanitized builds, its assertions would need its library.
  target_compile_definitions(taper_${isa} PRIVATE HWY_IS_DEBUG_BUILD=0)
  if(TAPER_HIGHWAY_${isa})
    target_compile_definitions(taper_${isa} PRIVATE HWY_BASELINE_TARGETS=${TAPER_HIGHWAY_${isa}})
  endif()
  list(APPEND objects $<TARGET_OBJECTS:taper_${isa}>)
endforeach()

function(taper_offer_headers target)
  add_dependencies(${target} taper_generate)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<BUILD_INTERFACE:${TAPER_GENERATED}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endfunction()

function(taper_add_shared target exports operators)
  add_library(${target} SHARED ${objects} ${operators})
  taper_offer_headers(${target})
  target_link_libraries(${target} PRIVATE ${TAPER_LIBDEFLATE} ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
  configure_file(${PROJECT_SOURCE_DIR}/cmake/${exports} ${exports} @ONLY)
  target_link_options(${target} PRIVATE -Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/${exports} ${TAPER_SHARED_FLAGS})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME taper LINKER_LANGUAGE CXX
                        LINK_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/${exports})
  if(NOT SKBUILD)  # A wheel cannot hold symbolic links. The number is that of the C API's ABI.
    set_target_properties(${target} PROPERTIES SOVERSION 1)
  endif()
endfunction()

add_executable(taper_select cli/select_main.cpp)
if(TAPER_SELECT_MODELS)
  target_sources(taper_select PRIVATE ${objects} $<TARGET_OBJECTS:taper_all_operators>)
  target_link_libraries(taper_select PRIVATE ${TAPER_LIBDEFLATE} ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
  set(operators ${TAPER_GENERATED}/selection.cpp)
  add_custom_command(OUTPUT ${operators} COMMAND taper_select ${operators} ${TAPER_SELECTED_FILES}
                     DEPENDS taper_select ${TAPER_SELECTED_FILES} COMMENT "Selecting operators" VERBATIM)
  add_library(taper_selection OBJECT ${operators})
  set(operators $<TARGET_OBJECTS:taper_selection>)
  # A shared library must keep all that it exports, so it has only the C API. C++ links the static one.
  taper_add_shared(taper_c c_exports.map ${operators})
  add_library(taper INTERFACE)
  target_link_libraries(taper INTERFACE taper_static)
else()
  set(operators $<TARGET_OBJECTS:taper_all_operators>)
  taper_add_shared(taper exports.map ${operators})
  target_link_libraries(taper_select PRIVATE taper)
endif()
add_library(taper_static STATIC ${objects} ${operators})
taper_offer_headers(taper_static)
target_link_libraries(taper_static INTERFACE deflate z pthread ${CMAKE_DL_LIBS})
target_link_options(taper_static INTERFACE ${TAPER_DROP_UNUSED})
set_target_properties(taper_static PROPERTIES OUTPUT_NAME taper EXPORT_NAME static LINKER_LANGUAGE CXX)

if(TAPER_DISTRIBUTED)
  add_subdirectory(distributed)
endif()
if(TAPER_GPU)
  add_subdirectory(backends/gpu)
endif()

if(TAPER_TEXT)
  add_subdirectory(text)
endif()

add_subdirectory(hipify)

set(running cli/progress.cpp cli/report.cpp cli/run.cpp)
file(GLOB monitor_sources CONFIGURE_DEPENDS profiler/monitor/*.cpp)
file(GLOB flight_sources CONFIGURE_DEPENDS distributed/flight/*.cpp)
set(commands cli/compile.cpp cli/convert.cpp cli/flight.cpp cli/hipify.cpp cli/inspect.cpp cli/main.cpp cli/profile.cpp
    cli/quantize.cpp cli/text_options.cpp)
add_library(taper_running OBJECT ${running})
add_executable(taper_cli ${commands} ${monitor_sources} ${flight_sources} $<TARGET_OBJECTS:taper_running>)
add_library(taper_main STATIC cli/embedded_main.cpp $<TARGET_OBJECTS:taper_running>)
taper_join(taper_running 9 ${running})
foreach(sources commands monitor_sources flight_sources)
  taper_join(taper_cli 9 ${${sources}})
endforeach()
if(TAPER_TEXT)
  file(GLOB text_commands CONFIGURE_DEPENDS cli/text/*.cpp)
  taper_join(taper_cli 9 ${text_commands})
  target_sources(taper_cli PRIVATE ${text_commands} base/platform/console_posix.cpp)
  target_link_libraries(taper_cli PRIVATE taper_server)
endif()
list(TRANSFORM TAPER_BACKENDS REPLACE ".+" "\"\\0\"" OUTPUT_VARIABLE backends)
list(JOIN backends "," backends)
target_compile_definitions(taper_cli PRIVATE "TAPER_BACKENDS=${backends}" TAPER_HAS_GPU=$<IF:$<BOOL:${TAPER_GPU}>,true,false>)
target_compile_definitions(taper_cli PRIVATE TAPER_HAS_TEXT=$<IF:$<BOOL:${TAPER_TEXT}>,true,false>)
target_link_libraries(taper_cli PRIVATE taper taper_hipify_objects $<TARGET_NAME_IF_EXISTS:taper_gpu>
                      $<TARGET_NAME_IF_EXISTS:taper_text> ${CMAKE_DL_LIBS})
foreach(target taper_running taper_cli taper_main taper_select)
  add_dependencies(${target} taper_generate)
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:taper_internal>)
endforeach()
set_target_properties(taper_cli taper_select PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set_target_properties(taper_cli PROPERTIES OUTPUT_NAME taper)
set_target_properties(taper_select PROPERTIES OUTPUT_NAME taper-select EXPORT_NAME select)
set_target_properties(taper_main PROPERTIES EXPORT_NAME main)

add_library(taper::taper ALIAS taper)
add_library(taper::static ALIAS taper_static)
add_library(taper::main ALIAS taper_main)
add_executable(taper::select ALIAS taper_select)
