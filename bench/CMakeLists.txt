find_package(benchmark REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(kernel_bench kernel_bench.cpp tensors.cpp workloads.cpp)
target_include_directories(kernel_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(kernel_bench PRIVATE halotile benchmark::benchmark nlohmann_json::nlohmann_json)

add_executable(machine_limits machine_limits.cpp)
target_compile_options(machine_limits PRIVATE -O2 -ffp-contract=fast)
target_link_libraries(machine_limits PRIVATE Threads::Threads)
