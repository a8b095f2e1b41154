# libhalotile.so. Sources are found by folder, so adding an op needs no change here.

include(GNUInstallDirs)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS runtime/*.cpp kernels/*.cpp comm/*.cpp vae/*.cpp
  capi/*.cpp)
list(FILTER sources EXCLUDE REGEX "_(cuda|gloo)\\.cpp$")
set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "_simd\\.cpp$")

add_library(halotile SHARED ${sources})
target_include_directories(halotile
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE ${PROJECT_SOURCE_DIR})
set_source_files_properties(capi/status.cpp runtime/gpu.cpp runtime/backend_cuda.cpp
  comm/job.cpp comm/transport/transport_gloo.cpp
  PROPERTIES COMPILE_DEFINITIONS HT_VERSION="${PROJECT_VERSION}")
target_link_libraries(halotile PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(halotile PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/capi/exports.map)
set_target_properties(halotile PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/capi/exports.map)
if(NOT SKBUILD)  # a wheel holds no links, so the library has one name there
  set_target_properties(halotile PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
add_library(halotile::halotile ALIAS halotile)

# Compiles the *_simd.cpp files once more, for a wider instruction set. Of an inline function that
# several objects hold, the linker keeps the first copy; so these objects go after the portable
# ones, narrowest first, and no wide instruction leaks into code that any processor may run.
function(add_simd_build name)
  string(TOUPPER ${name} upper)
  add_library(simd_${name} OBJECT ${simd_sources})
  target_include_directories(simd_${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(simd_${name} PRIVATE HT_SIMD_${upper})
  target_compile_options(simd_${name} PRIVATE ${ARGN})
  target_link_libraries(halotile PRIVATE $<TARGET_OBJECTS:simd_${name}>)
  add_dependencies(halotile simd_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_simd_build(avx2 -mavx2 -mfma -mf16c)
  add_simd_build(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
