# Sets NVCC, CUDA_MAJOR, CUDA_INCLUDE_DIR and CUDA_RUNTIME if there is a CUDA toolkit. Without CUDA 13
# on the machine, make test puts NVIDIA's Python packages of it into .venv.

file(GLOB packaged ${PROJECT_SOURCE_DIR}/.venv/cuda/nvidia/cu13/bin)
find_program(NVCC nvcc NO_CACHE HINTS ${packaged} PATHS /usr/local/cuda/bin)
if(NVCC)
  execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9]+)" _ "${banner}")
  set(CUDA_MAJOR ${CMAKE_MATCH_1})
  file(REAL_PATH ${NVCC} nvcc_file)
  cmake_path(GET nvcc_file PARENT_PATH nvcc_folder)
  find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h NO_CACHE REQUIRED HINTS ${nvcc_folder}/../include)
  find_file(CUDA_RUNTIME libcudart.so.${CUDA_MAJOR} NO_CACHE REQUIRED
    HINTS ${nvcc_folder}/../lib64 ${nvcc_folder}/../lib /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
endif()
