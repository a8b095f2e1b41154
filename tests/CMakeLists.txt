# One executable for each folder of tests. They see the library through its public header alone.

find_package(GTest REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC halotile GTest::gtest Threads::Threads)

# Further arguments are properties of the test.
function(add_test_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.c)
  if(NOT sources)
    return()
  endif()
  set(name ${folder}_tests)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE test_support GTest::gtest_main)
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:C>:-pedantic;-Werror>")

  # Optimising a test takes longer than running it. The loops are in support/ and the references.
  list(FILTER sources INCLUDE REGEX "_test\\.cpp$")
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O0)

  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 1500 ${ARGN})
endfunction()

# Objects, since they register themselves with GoogleTest.
add_library(test_ranks OBJECT comm/ranks.cpp)
target_link_libraries(test_ranks PUBLIC test_support)

add_test_folder(runtime)
add_test_folder(kernels)
add_test_folder(comm)
add_test_folder(vae)
add_test_folder(abi)
target_compile_definitions(abi_tests PRIVATE HT_HEADERS="${PROJECT_SOURCE_DIR}/include/halotile")
set_source_files_properties(abi/op_calls.cpp abi/rank_calls.cpp abi/runtime_calls.cpp
  abi/vae_calls.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(vae_tests PRIVATE test_ranks)
# The rank that tests/ranks starts many times, and does harm to.
add_executable(test_rank ranks/rank.cpp comm/collective_cases.cpp)
target_link_libraries(test_rank PRIVATE test_ranks)
if(TARGET halotile_cuda)
  add_library(range_printer MODULE train/range_printer.c)
  target_include_directories(range_printer SYSTEM PRIVATE ${CUDA_INCLUDE_DIR} ${CUBLASLT_INCLUDE_DIR})
endif()
add_test_folder(huge LABELS full RUN_SERIAL ON)

# Never built, like the next: tests/abi/test_frozen.py compiles it.
add_library(frozen_for_lint OBJECT EXCLUDE_FROM_ALL abi/frozen/client.c)
target_include_directories(frozen_for_lint PRIVATE abi/frozen)

# Never built: it tells clang-tidy how to read the targets of fuzz/, which is a project of its own.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*.cpp)
add_library(fuzz_for_lint OBJECT EXCLUDE_FROM_ALL ${fuzz_sources})
target_link_libraries(fuzz_for_lint PRIVATE test_support)
