// What kernels and bindings share. Free of torch and of device code.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kvq {

enum class FloatType { kFloat32, kFloat16, kBFloat16 };
enum class Fp8Type { kE4M3, kE5M2 };

constexpr int bytes_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

// Where a kernel runs. The caller has made `device` current.
struct Queue {
  int device;
  cudaStream_t stream;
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

}  // namespace kvq
