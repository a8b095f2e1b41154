# The GPU simulator: a stand-in for libcudart.so.13, and the command that puts it in place.

find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS
  base/*.cpp ptx/*.cpp memory/*.cpp machine/*.cpp isa/*.cpp runtime/*.cpp)
if(NOT CUDNN_INCLUDE_DIR)
  list(FILTER sources EXCLUDE REGEX "/cudnn[a-z_]*\\.cpp$")
endif()
if(NOT NCCL_INCLUDE_DIR)
  list(FILTER sources EXCLUDE REGEX "/nccl[a-z_]*\\.cpp$")
endif()

# Each call in CUDA's header gets a weak definition, which says that the simulator lacks it.
file(STRINGS ${CUDA_INCLUDE_DIR}/cuda_runtime_api.h declarations REGEX "CUDARTAPI cuda[A-Za-z0-9_]+\\(")
string(REGEX MATCHALL "CUDARTAPI cuda[A-Za-z0-9_]+" calls "${declarations}")
list(REMOVE_DUPLICATES calls)
list(TRANSFORM calls REPLACE "CUDARTAPI (.*)" "LACKS(\\1)")
list(JOIN calls "\n" calls)
file(CONFIGURE OUTPUT cuda_calls.inc CONTENT "${calls}\n")

add_library(gpusim_runtime SHARED ${sources})
target_include_directories(gpusim_runtime PRIVATE ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(gpusim_runtime SYSTEM PRIVATE ${CUDA_INCLUDE_DIR} ${CUBLASLT_INCLUDE_DIR})
foreach(folder IN ITEMS ${CUDNN_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
  if(folder)
    target_include_directories(gpusim_runtime SYSTEM PRIVATE ${folder})
  endif()
endforeach()
target_link_libraries(gpusim_runtime PRIVATE nlohmann_json::nlohmann_json)
# Lane arithmetic wraps, as a GPU's does, and is left to the vectoriser.
target_compile_options(gpusim_runtime PRIVATE
  -mavx2 -mfma -mf16c -mbmi -mlzcnt -fwrapv -fno-trapping-math -fno-semantic-interposition)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/runtime/exports.map)
target_link_options(gpusim_runtime PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(gpusim_runtime PROPERTIES
  OUTPUT_NAME cudart
  SOVERSION 13
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/gpusim
  CXX_VISIBILITY_PRESET default
  LINK_DEPENDS ${exports})
add_custom_command(TARGET gpusim_runtime POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcudart.so.13 lib/gpusim/libcuda.so.1
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcudart.so.13 lib/gpusim/libcublasLt.so.13
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcudart.so.13 lib/gpusim/libcudnn.so.9
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcudart.so.13 lib/gpusim/libnccl.so.2
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(gpusim main.cpp)
target_include_directories(gpusim PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(gpusim PRIVATE -O0)
target_link_libraries(gpusim PRIVATE CLI11::CLI11)
add_dependencies(gpusim gpusim_runtime)

if(HALOTILE_TESTS)
  include(programs.cmake)
endif()
