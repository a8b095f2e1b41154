# What pip puts into the Python package.

foreach(library halotile halotile_cuda halotile_gloo)
  if(TARGET ${library})
    install(TARGETS ${library} LIBRARY DESTINATION halotile/lib COMPONENT python)
  endif()
endforeach()

if(HALOTILE_TRAINER)
  set_target_properties(halotile_program PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS halotile_program RUNTIME DESTINATION halotile/bin COMPONENT python)
endif()

# NVIDIA's libraries are first sought where PyTorch's wheels put them: for CUDA 13, and then for 12.
if(TARGET halotile_cuda)
  set(folders cu13 cuda_runtime cublas cudnn nccl)
  list(TRANSFORM folders REPLACE ".+" "$ORIGIN/../../nvidia/\\0/lib")
  set_target_properties(halotile_cuda PROPERTIES INSTALL_RPATH "${folders}")
endif()
