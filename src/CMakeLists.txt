# The library and the command.
foreach(layer base cpu core ops autograd graph compiler formats runtime quantization nn capi)
  file(GLOB ${layer}_sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  list(APPEND sources ${${layer}_sources})
endforeach()
set_source_files_properties(${cpu_sources} core/random.cpp ops/matmul.cpp ops/random.cpp PROPERTIES COMPILE_OPTIONS
                            $<$<NOT:$<CONFIG:Debug>>:-O3>)

list(APPEND ops_sources ${CMAKE_CURRENT_SOURCE_DIR}/ops/forms.txt)
# The stamp is the rule's output, so that an edit that changes no schema recompiles one file.
set(generated_sources ${TAPER_GENERATED}/op_functions.cpp ${TAPER_GENERATED}/op_table.cpp)
add_custom_command(
  OUTPUT ${TAPER_GENERATED}/stamp
  BYPRODUCTS ${generated_sources} ${TAPER_GENERATED}/op_args.h ${TAPER_GENERATED}/taper/ops.h
             ${TAPER_GENERATED}/taper/tensor_methods.inc ${TAPER_GENERATED}/_operators.pyi
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/tools/generate_ops.py ${TAPER_GENERATED} ${ops_sources}
  COMMAND ${CMAKE_COMMAND} -E touch ${TAPER_GENERATED}/stamp
  DEPENDS ${PROJECT_SOURCE_DIR}/tools/generate_ops.py ${ops_sources}
  COMMENT "Generating the operator table")
add_custom_command(
  OUTPUT ${TAPER_GENERATED}/program_generated.h
  COMMAND ${TAPER_FLATC} --cpp --cpp-std c++17 --scoped-enums -o ${TAPER_GENERATED} ${CMAKE_CURRENT_SOURCE_DIR}/formats/program.fbs
  DEPENDS formats/program.fbs
  COMMENT "Generating the .taper schema")
add_custom_target(taper_generate DEPENDS ${TAPER_GENERATED}/stamp ${TAPER_GENERATED}/program_generated.h)

add_library(taper SHARED ${sources} ${generated_sources})
add_library(taper::taper ALIAS taper)
add_dependencies(taper taper_generate)
taper_join(taper 4 ${ops_sources})  # Few, so that an edited operator is soon rebuilt.
foreach(layer base core autograd graph compiler formats runtime quantization nn capi)
  taper_join(taper 9 ${${layer}_sources})
endforeach()
set_source_files_properties(formats/json.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS
                            "${TAPER_RAPIDJSON_OPTIONS}")
target_compile_features(taper PUBLIC cxx_std_20)
target_include_directories(taper PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<BUILD_INTERFACE:${TAPER_GENERATED}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(taper PRIVATE $<BUILD_INTERFACE:taper_internal> ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
# nodelete: the pool's threads run this code until the process ends.
configure_file(${PROJECT_SOURCE_DIR}/cmake/exports.map exports.map @ONLY)
target_link_options(taper PRIVATE -Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map
                    -Wl,-Bsymbolic-functions -Wl,-z,nodelete -Wl,--no-undefined)
set_target_properties(taper PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
if(TAPER_SANITIZE STREQUAL address)  # The fuzzers' coverage. It leaves out the SIMD loops, which it would slow most.
  target_compile_options(taper PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize-coverage=stack-depth)
endif()
if(NOT SKBUILD)  # A wheel cannot hold symbolic links. The number is that of the C API's ABI.
  set_target_properties(taper PROPERTIES SOVERSION 1)
endif()

# cpu/simd is compiled once for each instruction set.
file(GLOB simd_sources CONFIGURE_DEPENDS cpu/simd/*.cpp)
function(taper_add_isa isa)
  add_library(taper_${isa} OBJECT ${simd_sources})
  target_link_libraries(taper_${isa} PRIVATE taper_internal)
  target_compile_definitions(taper_${isa} PRIVATE TAPER_ISA=${isa} HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES)
  if(ARGN)
    target_compile_definitions(taper_${isa} PRIVATE HWY_BASELINE_TARGETS=${ARGN})
  endif()
  target_sources(taper PRIVATE $<TARGET_OBJECTS:taper_${isa}>)
  set(TAPER_ISAS ${TAPER_ISAS} ${isa} PARENT_SCOPE)
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  taper_add_isa(baseline HWY_SSE4)
  taper_add_isa(avx2 HWY_AVX2)
  taper_add_isa(avx512 HWY_AVX3)
else()
  taper_add_isa(baseline HWY_EMU128)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  taper_add_isa(neon)  # Which every such CPU has, and so Highway takes unasked.
endif()
set(TAPER_ISAS ${TAPER_ISAS} PARENT_SCOPE)

set_source_files_properties(runtime/build_info.cpp PROPERTIES COMPILE_DEFINITIONS
  "TAPER_VERSION=\"${PROJECT_VERSION}\";TAPER_COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\"")

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(taper_cli ${cli_sources})
taper_join(taper_cli 9 ${cli_sources})
target_link_libraries(taper_cli PRIVATE taper taper_internal)
set_target_properties(taper_cli PROPERTIES OUTPUT_NAME taper RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
