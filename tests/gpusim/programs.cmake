# The CUDA programs that test the simulator, as build/gpusim/FOLDER/NAME. They link the real runtime.

add_custom_target(gpusim_programs ALL)
add_custom_target(gpusim_slow_programs)

# Further arguments go to nvcc. Machine code is made only where a test needs its register counts.
# A name that ends in .VARIANT is a second build of its source.
function(add_cuda_program target name arch)
  set(program ${PROJECT_BINARY_DIR}/gpusim/${name})
  cmake_path(REPLACE_EXTENSION name cu OUTPUT_VARIABLE source)
  cmake_path(GET program PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${program}
    COMMAND ${NVCC} -std=c++20 -O1 --extended-lambda --expt-relaxed-constexpr -lineinfo --no-compress
            -gencode arch=compute_${arch},code=compute_${arch} -Xcompiler -ffp-contract=off
            -cudart none -cudadevrt none -Xlinker ${CUDA_RUNTIME} -I ${PROJECT_SOURCE_DIR} ${ARGN}
            -MMD -MF ${program}.d -o ${program} ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source}
    DEPFILE ${program}.d
    COMMENT "Building CUDA program ${name}"
    VERBATIM)
  target_sources(${target} PRIVATE ${program})
endfunction()

function(add_cuda_programs folder arch)
  foreach(name ${ARGN})
    add_cuda_program(gpusim_programs ${folder}/${name} ${arch})
  endforeach()
endfunction()

add_cuda_programs(probes 80 mma ldmatrix scalar approx warp block)
add_cuda_programs(probes 90a stmatrix wgmma_rounding wgmma_layout tma_tiled tma_im2col tensor_map
                  mbarrier cluster scalar_sm90 faults)
add_cuda_program(gpusim_programs probes/runtime 90a -gencode arch=compute_90a,code=sm_90a)

add_cuda_programs(examples 80 ampere host sizes)
add_cuda_programs(examples 90a hopper)
add_cuda_program(gpusim_programs examples/host.per_thread 80 --default-stream per-thread)
if(NCCL_INCLUDE_DIR)
  add_cuda_program(gpusim_programs examples/nccl 80 -I ${NCCL_INCLUDE_DIR})
endif()

add_cuda_programs(studies/sm80 80 attention_forward attention_backward conv_forward)
add_cuda_programs(studies/norms 80 group_norm layer_norm depthwise)
add_cuda_programs(studies/attention_sm90 90a forward backward)
add_cuda_programs(studies/conv_sm90 90a forward wgrad)

add_cuda_programs(vendor 80 cub)
# From NVIDIA's nvidia-cutlass package. Its Hopper GEMM takes over a minute to compile.
file(GLOB cutlass ${PROJECT_SOURCE_DIR}/.venv/cutlass/cutlass_library/source/include)
if(cutlass)
  add_cuda_program(gpusim_programs vendor/cutlass_sm80 80 -isystem ${cutlass} -DNDEBUG)
  add_cuda_program(gpusim_slow_programs vendor/cutlass_sm90 90a -isystem ${cutlass} -DNDEBUG)
endif()
