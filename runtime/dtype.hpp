#pragma once

#include <cstdint>

#include "halotile/tensor.h"

namespace ht {

enum class DType : uint32_t {
  f32 = HT_FLOAT32,
  f16 = HT_FLOAT16,
  bf16 = HT_BFLOAT16,
  f64 = HT_FLOAT64,
  i64 = HT_INT64,
  i32 = HT_INT32,
  i16 = HT_INT16,
  i8 = HT_INT8,
  u8 = HT_UINT8,
  boolean = HT_BOOL,
};

constexpr int64_t size_of(DType dtype) { return (static_cast<uint32_t>(dtype) >> 8 & 0xff) / 8; }

// One that kernels compute on, which fp64 is not.
constexpr bool is_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

// Null for a code that halotile does not know.
constexpr const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return "fp32";
    case DType::f16: return "fp16";
    case DType::bf16: return "bf16";
    case DType::f64: return "fp64";
    case DType::i64: return "int64";
    case DType::i32: return "int32";
    case DType::i16: return "int16";
    case DType::i8: return "int8";
    case DType::u8: return "uint8";
    case DType::boolean: return "bool";
  }
  return nullptr;
}

}  // namespace ht
