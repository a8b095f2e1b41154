# The halotile program: a client of the public header like any other.

find_package(CLI11 QUIET)
if(NOT CLI11_FOUND)
  message(FATAL_ERROR "The halotile program needs CLI11 and other libraries. Install them with "
    "scripts/install-packages.sh build, or leave it out with -DHALOTILE_TRAINER=OFF; for pip, "
    "that is --config-settings=cmake.define.HALOTILE_TRAINER=OFF")
endif()
find_package(nlohmann_json REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
find_package(JPEG REQUIRED)
find_library(WEBP_DEMUX webpdemux REQUIRED)
if(NOT TARGET yaml-cpp::yaml-cpp)  # its name before 0.8
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(halotile_program ${sources})
set_target_properties(halotile_program PROPERTIES OUTPUT_NAME halotile)
target_include_directories(halotile_program PRIVATE ${PROJECT_SOURCE_DIR})
# The time goes in the library, so this code is built for a short wait instead.
target_compile_options(halotile_program PRIVATE -O1)
target_link_libraries(halotile_program PRIVATE
  halotile CLI11::CLI11 nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp PNG::PNG ZLIB::ZLIB
  JPEG::JPEG ${WEBP_DEMUX} Threads::Threads)
set_source_files_properties(data/resize.cpp files/png.cpp PROPERTIES COMPILE_OPTIONS -O3)
