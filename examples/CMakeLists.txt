# Builds with Taper, and also on its own against an installed one: cmake -S examples -B build-examples
cmake_minimum_required(VERSION 3.22)
project(taper_examples LANGUAGES CXX)
if(NOT TARGET taper::taper)
  find_package(taper REQUIRED)
endif()

add_executable(read_digit digits/read_digit.cpp)
target_link_libraries(read_digit PRIVATE taper::taper)
add_executable(forces forces/forces.cpp)
target_link_libraries(forces PRIVATE taper::taper)
