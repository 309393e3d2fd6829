// What kernels and bindings share. Free of torch and of device code.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/format.h"

namespace kvq {

enum class FloatType { kFloat32, kFloat16, kBFloat16 };

constexpr int bytes_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;  // the widest load or store of a thread

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Where a kernel runs. The caller has made `device` current.
struct DeviceStream {
  int device;
  cudaStream_t handle;
};

// Any tensor's layout, innermost dimension first, with neighbours merged where strides allow.
struct Layout {
  static constexpr int kMaxDims = 8;
  int dims;
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];  // in elements
};

// A tensor of any layout, mapped element by element onto a contiguous one.
struct Mapping {
  const void* input;
  void* output;
  int64_t count;
  Layout input_layout;
};

// [tokens, heads, head_size]. Strides are in elements.
struct HeadRows {
  void* data;
  int64_t token_stride, head_stride, column_stride = 1;
};

// One scale in device memory.
struct Scalar {
  void* data;
  FloatType type;
};

// Rows and columns at any strides. A stride of 0 repeats, so one Matrix describes any scale.
struct Matrix {
  void* data;
  int64_t row_stride, column_stride;  // in elements
  FloatType type;                     // unless it holds FP8
};

}  // namespace kvq
