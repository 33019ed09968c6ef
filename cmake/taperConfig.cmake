# What find_package(taper) reads.
include(${CMAKE_CURRENT_LIST_DIR}/taperTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/TaperEmbed.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/TaperHipify.cmake)
