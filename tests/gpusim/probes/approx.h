// The approximate instructions, and the ranges over which their errors are measured.
#pragma once
#include "formats.h"

enum Function { kEx2, kLg2, kRcp, kRsqrt, kSqrt, kSin, kCos, kTanh, kDiv, kDivFull };
constexpr const char* kFunctionNames[] = {"ex2.approx",  "lg2.approx", "rcp.approx", "rsqrt.approx",
                                          "sqrt.approx", "sin.approx", "cos.approx", "tanh.approx",
                                          "div.approx",  "div.full"};

#define EVALUATE(function, name, operands)                                  \
  if (f == function && ftz)                                                 \
    asm(name ".ftz.f32 %0, " operands ";" : "=f"(result) : "f"(x), "f"(y)); \
  if (f == function && !ftz) asm(name ".f32 %0, " operands ";" : "=f"(result) : "f"(x), "f"(y))

// The divisions compute y / x.
__device__ inline float approximate(Function f, bool ftz, float x, float y) {
  float result = 0;
  EVALUATE(kEx2, "ex2.approx", "%1");
  EVALUATE(kLg2, "lg2.approx", "%1");
  EVALUATE(kRcp, "rcp.approx", "%1");
  EVALUATE(kRsqrt, "rsqrt.approx", "%1");
  EVALUATE(kSqrt, "sqrt.approx", "%1");
  EVALUATE(kSin, "sin.approx", "%1");
  EVALUATE(kCos, "cos.approx", "%1");
  EVALUATE(kDiv, "div.approx", "%2, %1");
  EVALUATE(kDivFull, "div.full", "%2, %1");
  if (f == kTanh) asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));  // has no .ftz form
  return result;
}

__host__ __device__ inline double exact(Function f, double x, double y) {
  switch (f) {
    case kEx2: return exp2(x);
    case kLg2: return log2(x);
    case kRcp: return 1 / x;
    case kRsqrt: return 1 / sqrt(x);
    case kSqrt: return sqrt(x);
    case kSin: return sin(x);
    case kCos: return cos(x);
    case kTanh: return tanh(x);
    default: return y / x;
  }
}

// A numerator in [1, 2) for the divisor with these bits.
__host__ __device__ inline float numerator(uint32_t bits) {
  return 1 + (bits * 0x9e3779b1 >> 9) * 0x1p-23f;
}

struct Range {
  Function f;
  float low, high;  // magnitudes
  bool both_signs, relative;
  double bound;  // the H100's largest error over every x in the range, rounded up

  __host__ __device__ double error(float x, float y, float got) const {
    const double want = exact(f, x, y), off = fabs(got - want);
    return got != got ? INFINITY : relative ? off / fabs(want) : off;
  }
  std::string name(bool ftz) const {
    return text("%s%s %s[%g,%g] %s", kFunctionNames[f], ftz ? ".ftz" : "", both_signs ? "+-" : "",
                low, high, relative ? "relative" : "absolute");
  }
};

constexpr Range kRanges[] = {
    {kEx2, 0x1p-126f, 126, true, true, 1.5e-7},
    {kLg2, 0.5f, 2, false, false, 2.2e-7},
    {kLg2, 2, 0x1p127f, false, true, 1.6e-7},
    {kLg2, 0x1p-126f, 0.5f, false, true, 2.3e-7},
    {kRcp, 0x1p-126f, 0x1p126f, true, true, 9.9e-8},
    {kRsqrt, 0x1p-126f, 0x1p127f, false, true, 1.3e-7},
    {kSqrt, 0x1p-126f, 0x1p127f, false, true, 1.1e-7},
    {kSin, 0x1p-126f, 3.1416f, true, false, 5.0e-7},
    {kSin, 3.1416f, 1000, true, false, 1.4e-4},
    {kCos, 0x1p-126f, 3.1416f, true, false, 4.1e-7},
    {kCos, 3.1416f, 1000, true, false, 1.4e-4},
    {kTanh, 0x1p-126f, 0x1p127f, true, true, 1.2e-5},
    {kDiv, 0x1p-126f, 0x1p126f, true, true, 1.6e-7},
    {kDivFull, 0x1p-126f, 0x1p126f, true, true, 1.6e-7},
};
