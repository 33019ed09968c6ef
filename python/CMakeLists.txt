# The extension module. The build folder's python/ is a package that can be imported in place.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND OR NOT Python_NumPy_VERSION VERSION_GREATER_EQUAL 2)
  message(FATAL_ERROR "Building the Python module needs nanobind and NumPy 2. Run:\n"
                      "  ${Python_EXECUTABLE} -m pip install nanobind 'numpy>=2'\n")
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/taper)
file(GLOB module_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER module_sources EXCLUDE REGEX "/(distributed|gpu|optional_libraries)\\.cpp$")
nanobind_add_module(_C NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${module_sources} src/optional_libraries.cpp)
taper_join(_C 8 ${module_sources})
target_include_directories(_C PRIVATE src)
target_link_libraries(_C PRIVATE taper taper_hipify_objects taper_internal Python::NumPy)

# The bindings of the optional libraries form units of their own, and only optional_libraries.cpp is told which
# of them are built. Changing one of their options therefore recompiles no other part of the module.
foreach(library distributed gpu text)
  string(TOUPPER ${library} option)
  set_property(SOURCE src/optional_libraries.cpp APPEND PROPERTY COMPILE_DEFINITIONS
               TAPER_HAS_${option}=$<IF:$<BOOL:${TAPER_${option}}>,true,false>)
  if(TAPER_${option})
    file(GLOB library_sources CONFIGURE_DEPENDS src/${library}.cpp src/${library}/*.cpp)
    target_sources(_C PRIVATE ${library_sources})
    set_source_files_properties(${library_sources} PROPERTIES UNITY_GROUP ${library})
    target_link_libraries(_C PRIVATE taper_${library})
  endif()
endforeach()

# With RPATH instead of RUNPATH, the interpreter's own search path applies too. In a conda environment, the loader
# then finds conda's libstdc++. The system's older libstdc++ would stop PyTorch from being imported afterwards.
target_link_options(_C PRIVATE -Wl,--disable-new-dtags)
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})

file(GLOB package_files CONFIGURE_DEPENDS taper/*.py taper/*.pyi taper/py.typed taper/ao taper/autograd taper/backends taper/cpu taper/cuda taper/distributed
     taper/distributions taper/export taper/fx taper/nn taper/optim taper/profiler taper/sparse taper/_subclasses taper/text taper/utils)
file(MAKE_DIRECTORY ${package}/bin)
foreach(file ${package_files} ${TAPER_GENERATED}/_operators.pyi)
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin/taper ${package}/bin/taper SYMBOLIC)
# The headers and libraries that extensions are compiled against, at the paths that they have in a wheel.
file(MAKE_DIRECTORY ${package}/include/taper)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/src ${package}/lib SYMBOLIC)
file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/taper/*)
foreach(file ${headers} ${TAPER_GENERATED}/taper/ops.h ${TAPER_GENERATED}/taper/tensor_methods.inc)
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${package}/include/taper/${name} SYMBOLIC)
endforeach()

if(SKBUILD)  # The install prefix is the package's folder.
  set_target_properties(_C PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
  install(TARGETS _C DESTINATION .)
  install(FILES ${TAPER_GENERATED}/_operators.pyi DESTINATION .)
endif()
