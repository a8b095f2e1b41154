// A program of examples runs the one that it is given: as it should be, or with `broken` after the
// name, with a fault planted. "Planted: NAME" marks the line that the simulator must point at.
#pragma once

#include <map>

#include "tests/gpusim/probes/probe.h"

using Examples = std::map<std::string, void (*)(bool broken)>;

inline int run_example(int argc, char** argv, const Examples& examples) {
  CHECK(argc < 2 || !examples.contains(argv[1]));
  examples.at(argv[1])(argc > 2 && argv[2] == std::string("broken"));
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
  return 0;
}

template <class T = int>
T* unwritten(size_t count) {
  T* values = nullptr;
  CHECK(cudaMalloc(&values, count * sizeof(T)));
  return values;
}

template <class T = int>
T* zeros(size_t count) {
  T* values = unwritten<T>(count);
  CHECK(cudaMemset(values, 0, count * sizeof(T)));
  CHECK(cudaDeviceSynchronize());
  return values;
}

template <class T>
T fetch(const T* from) {
  T value;
  CHECK(cudaMemcpy(&value, from, sizeof value, cudaMemcpyDeviceToHost));
  return value;
}
