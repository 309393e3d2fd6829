#include <torch/csrc/stable/library.h>

#include "bindings/mapping.h"
#include "bindings/matrix.h"
#include "kernels/quantize/static_scale.h"

namespace kvq {
namespace {

// The scale's shape chooses the kernel. Without `q`, only a dynamic scale is computed.
void run_quantize(const Named& x, const Named* q, const Named& scale, Fp8Type fp8_type,
                  bool is_static) {
  const Minifloat format = minifloat_of(fp8_type);
  if (scale.tensor.numel() == 1) {
    if (!is_static && (!q || scale.tensor.scalar_type() == ScalarType::Float)) {
      return run_dynamic_mapping(x, q, scale, fp8_type, format);
    }
    const int device = require_one_gpu({x, *q, scale});
    const StaticScaleParams params{describe_scalar(scale), describe_mapping(x, q),
                                   float_type_of(x.tensor, x.name), fp8_type};
    if (!is_static) run_dynamic_mapping(x, nullptr, scale, fp8_type, format);
    return run(quantize_static, params, device);
  }
  const int device = check_matrices(x, q, &scale.tensor);
  const MatrixParams params{x.tensor.size(0),
                            x.tensor.size(1),
                            describe_floats(x),
                            q ? describe_matrix(q->tensor) : Matrix{},
                            describe_scale(&scale.tensor),
                            Conversion::kQuantize,
                            fp8_type,
                            format};
  is_static ? run_static_matrix(params, device) : run_dynamic_matrix(params, scale.tensor, device);
}

void quantize_into(const Named& x, const Named& q, const Named& scale, bool is_static) {
  run_quantize(x, &q, scale, fp8_type_of(q.tensor.scalar_type(), q.name), is_static);
}

void quantize_op(Tensor x, Tensor scale, Tensor q) {
  quantize_into({"x", x}, {"q", q}, {"scale", scale}, true);
}

void quantize_dynamic_op(Tensor x, Tensor q, Tensor scale) {
  quantize_into({"x", x}, {"q", q}, {"scale", scale}, false);
}

void per_tensor_quant_fp8_op(Tensor input, Tensor output_q, Tensor output_s, bool is_static) {
  require_float32(output_s, "output_s");
  require(output_s.numel() == 1, "output_s must have 1 element, not shape ", ShapeOf{output_s});
  quantize_into({"input", input}, {"output_q", output_q}, {"output_s", output_s}, is_static);
}

void compute_scale_op(Tensor x, ScalarType fp8_dtype, Tensor scale) {
  run_quantize({"x", x}, nullptr, {"scale", scale}, fp8_type_of(fp8_dtype, "fp8_dtype"), false);
}

void dequantize_op(Tensor q, Tensor scale, Tensor x) {
  const Named input{"q", q}, output{"x", x};
  const Fp8Type fp8_type = fp8_type_of(q.scalar_type(), "q");
  if (scale.numel() == 1) {
    const int device = require_one_gpu({input, output, {"scale", scale}});
    return run(dequantize,
               {describe_scalar({"scale", scale}), describe_mapping(input, &output),
                float_type_of(x, "x"), fp8_type},
               device);
  }
  const int device = check_matrices(input, &output, &scale);
  run_static_matrix(
      {q.size(0), q.size(1), describe_matrix(q), describe_floats(output), describe_scale(&scale),
       Conversion::kDequantize, fp8_type, minifloat_of(fp8_type)},
      device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvq, CUDA, library) {
  library.impl("quantize", TORCH_BOX(&quantize_op));
  library.impl("quantize_dynamic", TORCH_BOX(&quantize_dynamic_op));
  library.impl("per_tensor_quant_fp8", TORCH_BOX(&per_tensor_quant_fp8_op));
  library.impl("compute_scale", TORCH_BOX(&compute_scale_op));
  library.impl("dequantize", TORCH_BOX(&dequantize_op));
}

}  // namespace kvq
