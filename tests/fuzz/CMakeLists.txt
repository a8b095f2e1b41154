# The libFuzzer targets. A project of its own, since it needs Clang and only a few of the sources.
cmake_minimum_required(VERSION 3.22)
project(halotile_fuzz LANGUAGES CXX)

set(root ${PROJECT_SOURCE_DIR}/../..)
set(HALOTILE_SANITIZE address,undefined,fuzzer-no-link)
include(${root}/cmake/settings.cmake)
# An index past a string's or a vector's size is often inside its block, where ASan sees nothing.
add_compile_definitions(_GLIBCXX_ASSERTIONS)
include_directories(${root} ${root}/include)

find_package(nlohmann_json REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(ZLIB REQUIRED)

add_library(files STATIC
  ${root}/train/files/encodings.cpp ${root}/train/files/file.cpp ${root}/train/files/json.cpp)
target_link_libraries(files PUBLIC nlohmann_json::nlohmann_json yaml-cpp ZLIB::ZLIB)

# Further arguments are the sources under test.
function(add_fuzzer name)
  list(TRANSFORM ARGN PREPEND ${root}/)
  add_executable(${name} ${name}.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE files -fsanitize=fuzzer)
endfunction()

add_fuzzer(safetensors train/files/safetensors.cpp)
# Guided by the JSON library's coverage, it would spend its time on tables that do not parse. The
# text target has that guidance.
add_library(unguided_json OBJECT ${root}/train/files/json.cpp)
target_compile_options(unguided_json PRIVATE -fno-sanitize=fuzzer-no-link)
target_link_libraries(unguided_json PRIVATE files)
target_link_libraries(safetensors PRIVATE unguided_json)
add_fuzzer(idx train/data/idx.cpp)
add_fuzzer(tar train/data/tar.cpp)
add_fuzzer(text train/data/metadata.cpp train/data/exif.cpp)

file(GLOB control CONFIGURE_DEPENDS RELATIVE ${root} ${root}/comm/control/*.cpp)
list(REMOVE_ITEM control comm/control/launcher.cpp)
add_fuzzer(control ${control} runtime/error.cpp runtime/thread.cpp)
# control.cpp stands in for these. The last is steady_clock::now.
foreach(symbol poll nanosleep __cxa_begin_catch _ZNSt6chrono3_V212steady_clock3nowEv)
  target_link_options(control PRIVATE LINKER:--wrap=${symbol})
endforeach()
