cmake_minimum_required(VERSION 3.22)
project(halotile VERSION 0.1.0 LANGUAGES C CXX)

option(HALOTILE_TRAINER "Build the halotile program" ON)
option(HALOTILE_TESTS "Build the tests" OFF)
option(HALOTILE_BENCHMARKS "Build the benchmarks" OFF)
set(HALOTILE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

include(cmake/settings.cmake)
include(cmake/library.cmake)

if(HALOTILE_TRAINER)
  add_subdirectory(train)
endif()
if(HALOTILE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(HALOTILE_BENCHMARKS)
  add_subdirectory(bench)
endif()

include(cmake/install.cmake)
