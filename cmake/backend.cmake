# libhalotile_cuda.so, from every *.cu and *_cuda.cpp, and the *_shared.cpp that both libraries hold.

set(HALOTILE_CUDA_ARCHITECTURES "80;90" CACHE STRING
  "Machine code to embed. sm_80's serves sm_86 and sm_89; later GPUs compile the PTX")

# -fmad=false: the assembler would fuse multiplies and adds where the simulator cannot see it.
set(nvcc_options -std=c++20 -O2 -fmad=false --expt-relaxed-constexpr -lineinfo --no-compress
  -Xcompiler -fPIC,-fvisibility=hidden,-Werror=narrowing -I ${PROJECT_SOURCE_DIR} -I ${PROJECT_SOURCE_DIR}/include)
set(hopper_targets -gencode arch=compute_90a,code=[sm_90a,compute_90a])
set(other_targets -gencode arch=compute_80,code=compute_80)
foreach(architecture ${HALOTILE_CUDA_ARCHITECTURES})
  list(APPEND other_targets -gencode arch=compute_80,code=sm_${architecture})
endforeach()

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS runtime/*_cuda.cpp kernels/*_cuda.cpp comm/*_cuda.cpp
  kernels/*_shared.cpp)
add_library(halotile_cuda MODULE ${host_sources}
  runtime/error.cpp runtime/thread.cpp runtime/view.cpp)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS kernels/*.cu comm/*.cu)
foreach(source ${kernel_sources})
  cmake_path(GET source STEM stem)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/cuda/${folder})
  set(name ${folder}/${stem})
  set(object ${PROJECT_BINARY_DIR}/cuda/${name}.o)
  set(targets ${other_targets})
  if(name MATCHES "_sm90$")
    set(targets ${hopper_targets})
  endif()
  add_custom_command(OUTPUT ${object}
    COMMAND ${NVCC} ${nvcc_options} ${targets} -MMD -MF ${object}.d -c ${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Building CUDA object ${name}.o"
    VERBATIM)
  target_sources(halotile_cuda PRIVATE ${object})
endforeach()

target_include_directories(halotile_cuda PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(halotile_cuda SYSTEM PRIVATE ${CUDA_INCLUDE_DIR} ${CUBLASLT_INCLUDE_DIR})
foreach(library CUDNN NCCL)
  if(${library}_INCLUDE_DIR)
    target_include_directories(halotile_cuda SYSTEM PRIVATE ${${library}_INCLUDE_DIR})
  endif()
  target_compile_definitions(halotile_cuda PRIVATE HT_HAS_${library}=$<BOOL:${${library}_INCLUDE_DIR}>)
endforeach()
target_link_libraries(halotile_cuda PRIVATE ${CUDA_RUNTIME} Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(halotile_cuda PRIVATE LINKER:--no-undefined LINKER:--enable-new-dtags
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/capi/exports.map)
set_target_properties(halotile_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS halotile_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
