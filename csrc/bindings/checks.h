// Argument checks. Their wording follows kvq_plugin/ops/checks.py, which serves the other devices.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <sstream>
#include <stdexcept>

#include "common/types.h"

namespace kvq {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Prints a tensor's shape, and reads it only if a check fails.
struct ShapeOf {
  const Tensor& tensor;
};

inline std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
  out << '[';
  for (int64_t dim = 0; dim < shape.tensor.dim(); ++dim) {
    out << (dim ? ", " : "") << shape.tensor.size(dim);
  }
  return out << ']';
}

// Python sees std::invalid_argument as ValueError.
template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

inline FloatType float_type_of(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::BFloat16) return FloatType::kBFloat16;
  if (type == ScalarType::Half) return FloatType::kFloat16;
  require(type == ScalarType::Float, name, " must be bfloat16, float16 or float32, not ", type);
  return FloatType::kFloat32;
}

inline Fp8Type fp8_type_of(ScalarType type, const char* name) {
  if (type == ScalarType::Float8_e5m2) return Fp8Type::kE5M2;
  require(type == ScalarType::Float8_e4m3fn || type == ScalarType::Byte, name,
          " must be FP8 or uint8 (on NVIDIA GPUs: float8_e4m3fn or float8_e5m2), not ", type);
  return Fp8Type::kE4M3;
}

inline void require_float32(const Tensor& scale, const char* name) {
  require(scale.scalar_type() == ScalarType::Float, name, " must be float32, not ",
          scale.scalar_type());
}

inline void require_no_overlap(const Tensor& output, const char* name) {
  const auto sizes = output.sizes(), strides = output.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    require(sizes[dim] <= 1 || strides[dim] != 0 || output.numel() == 0, name,
            " is written, so it cannot be an expanded view");
  }
}

struct Named {
  const char* name;
  const Tensor& tensor;
};

inline void require_same_shape(const Named& input, const Named& other) {
  require(other.tensor.sizes().equals(input.tensor.sizes()), other.name, " must have the shape of ",
          input.name, ": ", ShapeOf{other.tensor}, " against ", ShapeOf{input.tensor});
}

// Returns the index of the GPU that all the tensors are on.
inline int require_one_gpu(std::initializer_list<Named> tensors) {
  const Named& first = *tensors.begin();
  const int device = first.tensor.is_cuda() ? first.tensor.get_device_index() : -1;
  for (const Named& other : tensors) {
    require((other.tensor.is_cuda() ? other.tensor.get_device_index() : -1) == device, other.name,
            " must be on the same device as ", first.name);
  }
  return device;
}

}  // namespace kvq
