# libhalotile_gloo.so, for CPUs on several hosts, where Gloo is installed. It is loaded on first use,
# so that nothing else needs Gloo and the libraries behind it.

find_path(GLOO_INCLUDE_DIR gloo/transport/tcp/device.h NO_CACHE)
find_library(GLOO_LIBRARY gloo NO_CACHE)
if(NOT GLOO_INCLUDE_DIR OR NOT GLOO_LIBRARY)
  return()
endif()

add_library(halotile_gloo MODULE
  comm/transport/transport_gloo.cpp runtime/error.cpp runtime/thread.cpp)
target_include_directories(halotile_gloo PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(halotile_gloo SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
target_link_libraries(halotile_gloo PRIVATE ${GLOO_LIBRARY} Threads::Threads)
target_link_options(halotile_gloo PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/capi/exports.map)
install(TARGETS halotile_gloo LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
add_dependencies(programs halotile_gloo)
