# Against an installed halotile: cmake -B build -DCMAKE_PREFIX_PATH=DIR
cmake_minimum_required(VERSION 3.22)
project(halotile_examples C)
if(NOT TARGET halotile::halotile)
  find_package(halotile REQUIRED)
endif()

foreach(name one_op sharded_step tiled_decode)
  add_executable(${name} ${name}.c)
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_link_libraries(${name} PRIVATE halotile::halotile)
endforeach()
