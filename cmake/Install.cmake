# Installs the library, its headers, the command, and packages for CMake and pkg-config.
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(taper_cli PROPERTIES INSTALL_RPATH $ORIGIN/${lib_from_bin})
install(TARGETS taper EXPORT taper)
install(TARGETS taper_cli)
if(SKBUILD)
  # The command is also the wheel's script, as a wrapper in Python would take longer to start than a model does.
  # These are the places of packages as seen from scripts: in a virtual or conda environment or with --user, on
  # Fedora, on Debian, and with --target. The last path is that of the copy inside the package.
  set(python python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  if(Python_SOABI MATCHES "^cpython-[0-9]+t")  # It is free-threaded.
    string(APPEND python t)
  endif()
  set(paths lib/${python}/site-packages lib64/${python}/site-packages lib/${python}/dist-packages
            lib/python3/dist-packages .)
  list(TRANSFORM paths REPLACE ".+" "$ORIGIN/../\\0/taper/${CMAKE_INSTALL_LIBDIR}")
  set_target_properties(taper_cli PROPERTIES INSTALL_RPATH "${paths};$ORIGIN/${lib_from_bin}")
  install(TARGETS taper_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
if(TAPER_DISTRIBUTED)
  install(TARGETS taper_distributed EXPORT taper)
  foreach(backend ${TAPER_BACKENDS})
    install(TARGETS taper_${backend} DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endforeach()
endif()
if(TAPER_SELECT_MODELS)
  install(TARGETS taper_c)
endif()
if(NOT SKBUILD)  # They would triple a wheel's size.
  set_target_properties(taper_select PROPERTIES INSTALL_RPATH $ORIGIN/${lib_from_bin})
  install(TARGETS taper_static taper_main taper_select EXPORT taper)
endif()
install(DIRECTORY include/taper ${TAPER_GENERATED}/taper TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/taper)
install(EXPORT taper NAMESPACE taper:: FILE taperTargets.cmake DESTINATION ${package_dir})
install(FILES cmake/taperConfig.cmake cmake/TaperEmbed.cmake DESTINATION ${package_dir})
write_basic_package_version_file(taperConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/taperConfigVersion.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT taper.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@include_from_lib@

Name: taper
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -ltaper
]])
install(FILES ${PROJECT_BINARY_DIR}/taper.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
if(TAPER_TEXT)
  file(CONFIGURE OUTPUT taper-text.pc @ONLY CONTENT [[
Name: taper-text
Description: Taper's models for text and speech
Version: @PROJECT_VERSION@
Requires: taper
Libs: -L${pcfiledir}/.. -ltaper_text
]])
  install(FILES ${PROJECT_BINARY_DIR}/taper-text.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
