// What kernels and bindings share. Free of torch and of device code.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kvq {

enum class FloatType { kFloat32, kFloat16, kBFloat16 };
enum class Fp8Type { kE4M3, kE5M2 };

constexpr int bytes_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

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

// The values of a narrow float format, for rounding to them without encoding them.
struct Grid {
  float max;
  float min_normal;
  float step;       // between neighbours in [1, 2)
  float min_scale;  // the floor that keeps a dynamic scale positive
  bool ties_up;     // toward +Inf, not to even
};

constexpr Grid ieee_grid(float max, float min_normal, float step) {
  return {max, min_normal, step, 1.0f / (max * 512.0f), false};
}

constexpr Grid kE4M3Grid = ieee_grid(448.0f, 0x1p-6f, 0x1p-3f);
constexpr Grid kE5M2Grid = ieee_grid(57344.0f, 0x1p-14f, 0x1p-2f);
constexpr Grid kFloat16Grid = ieee_grid(65504.0f, 0x1p-14f, 0x1p-10f);

constexpr Grid grid_of(Fp8Type type) { return type == Fp8Type::kE4M3 ? kE4M3Grid : kE5M2Grid; }
constexpr Grid fp4_grid(bool ties_up) { return {6.0f, 1.0f, 0.5f, 0x1p-50f, ties_up}; }

}  // namespace kvq
