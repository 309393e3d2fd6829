// Describes matrices and their scales to the kernels. The checks follow kvq_plugin/ops/matrix.py.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <optional>
#include <utility>

#include "bindings/checks.h"
#include "bindings/run.h"
#include "kernels/quantize/matrix.h"

namespace kvq {

inline const Tensor* pointer_to(const std::optional<Tensor>& tensor) {
  return tensor ? &*tensor : nullptr;
}

inline bool is_column_major(const Tensor& matrix) {
  return matrix.stride(0) == 1 && matrix.stride(1) == matrix.size(0);
}

// Checks one call's operands, and returns the index of their GPU. Only the input is required.
inline int check_matrices(const Named& input, const Named* output, const Tensor* scale) {
  const Tensor& x = input.tensor;
  const int device =
      require_one_gpu({input, output ? *output : input, {"scale", scale ? *scale : x}});
  if (scale && scale->numel() != 1) {
    const auto fits = [&](int dim) {
      return scale->size(dim) == x.size(dim) && scale->size(1 - dim) == 1;
    };
    require(x.dim() == 2 && scale->dim() == 2 && (fits(0) || fits(1)),
            "scale must have 1 element, or be [rows, 1] or [1, columns] of the matrix ", input.name,
            ": ", ShapeOf{*scale}, " against ", ShapeOf{x});
  }
  require(x.dim() == 2, input.name, " must be a matrix, not shape ", ShapeOf{x});
  if (output) {
    require_same_shape(input, *output);
    require(output->tensor.is_contiguous() || is_column_major(output->tensor), output->name,
            " must be contiguous or column-major");
  }
  return device;
}

// Torch allows a dimension of size 1 any stride.
inline Matrix describe_matrix(const Tensor& tensor, FloatType type = {}) {
  return {tensor.data_ptr(), tensor.size(0) == 1 ? 0 : tensor.stride(0),
          tensor.size(1) == 1 ? 1 : tensor.stride(1), type};
}

inline Matrix describe_floats(const Named& floats) {
  return describe_matrix(floats.tensor, float_type_of(floats.tensor, floats.name));
}

inline Matrix describe_scale(const Tensor* scale) {
  if (!scale) return {};
  const FloatType type = float_type_of(*scale, "scale");
  const auto stride = [&](int dim) {
    return scale->numel() > 1 && scale->size(dim) > 1 ? scale->stride(dim) : 0;
  };
  return {scale->data_ptr(), stride(0), stride(1), type};
}

// Makes rows run along the memory of the output, or else of the input. Under one scale, contiguous
// operands become a single row, whose width then matters no more.
template <typename Params, typename... Others>
void arrange(Params& params, Others&... others) {
  const Matrix& lead = params.output.data ? params.output : params.input;
  const auto operands = {&params.input, &params.output, &others...};
  if (lead.row_stride == 1 && lead.column_stride != 1) {
    std::swap(params.rows, params.columns);
    std::swap(params.scale.row_stride, params.scale.column_stride);
    for (Matrix* matrix : operands) std::swap(matrix->row_stride, matrix->column_stride);
  }
  if (params.scale.row_stride != 0 || params.scale.column_stride != 0) return;
  for (const Matrix* matrix : operands) {
    if (matrix->data && matrix->row_stride != params.columns * matrix->column_stride) return;
  }
  params.columns *= std::exchange(params.rows, 1);
  for (Matrix* matrix : operands) matrix->row_stride = 0;
}

// Writes token or channel scales, and converts by them.
inline void run_dynamic_matrix(MatrixParams params, const Tensor& scale, int device) {
  require(scale.is_contiguous(), "scale is written, so it must be contiguous");
  if (scale.numel() == 0) return;
  arrange(params);
  if (params.scale.column_stride == 0) return run(scale_tokens, params, device);
  const Tensor scratch = torch::stable::new_empty(scale, {kChannelScratchBytes}, ScalarType::Byte);
  run(scale_channels, {params, scratch.data_ptr()}, device);
}

inline void run_static_matrix(MatrixParams params, int device) {
  arrange(params);
  run(convert_matrix, params, device);
}

}  // namespace kvq
