# Sets CUDA_MAJOR, NVCC, CUDA_INCLUDE_DIR, CUBLASLT_INCLUDE_DIR and CUDA_RUNTIME if there is a whole
# CUDA toolkit. Without CUDA 13 on the machine, make test puts NVIDIA's Python packages of it into
# .venv. -DNVCC=PATH chooses another.

file(GLOB packaged ${PROJECT_SOURCE_DIR}/.venv/cuda/nvidia/cu13/bin)
find_program(NVCC nvcc NO_CACHE HINTS ${packaged} PATHS /usr/local/cuda/bin)
if(NOT NVCC)
  return()
endif()

execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE banner)
string(REGEX MATCH "release ([0-9]+)" _ "${banner}")
set(major ${CMAKE_MATCH_1})
file(REAL_PATH ${NVCC} nvcc_file)
cmake_path(GET nvcc_file PARENT_PATH nvcc_folder)
set(roots ${nvcc_folder}/.. ${nvcc_folder}/../targets/${CMAKE_SYSTEM_PROCESSOR}-linux)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h NO_CACHE HINTS ${roots} PATH_SUFFIXES include)
find_file(CUDA_RUNTIME libcudart.so.${major} NO_CACHE
  HINTS ${roots} /usr PATH_SUFFIXES lib64 lib lib/${CMAKE_LIBRARY_ARCHITECTURE})
# Where the toolkit is ours, PyTorch's packages bring this header and NVTX's.
file(GLOB beside_torch ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/cu${major}/include)
find_path(CUBLASLT_INCLUDE_DIR cublasLt.h NO_CACHE HINTS ${CUDA_INCLUDE_DIR} ${beside_torch})
# Optional. Version 9 is the first to have this header.
file(GLOB cudnn_beside_torch ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/cudnn/include)
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h NO_CACHE HINTS ${CUDA_INCLUDE_DIR} ${cudnn_beside_torch})
# Optional too, for more than one GPU.
file(GLOB nccl_beside_torch ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/nccl/include)
find_path(NCCL_INCLUDE_DIR nccl.h NO_CACHE HINTS ${CUDA_INCLUDE_DIR} ${nccl_beside_torch})

if(major GREATER_EQUAL 12 AND CUDA_INCLUDE_DIR AND CUDA_RUNTIME AND CUBLASLT_INCLUDE_DIR)
  set(CUDA_MAJOR ${major})
else()
  message(WARNING "Building for the CPU only: ${NVCC} is CUDA ${major}, but the GPU backend needs "
    "12 or 13, with its runtime and cuBLASLt's header")
endif()
