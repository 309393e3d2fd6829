#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "bindings/checks.h"
#include "bindings/run.h"
#include "kernels/dynamic_scale.h"
#include "kernels/static_scale.h"

namespace kvq {
namespace {

Layout merged_layout(const Named& input) {
  const auto sizes = input.tensor.sizes(), strides = input.tensor.strides();
  Layout layout{};
  for (int dim = input.tensor.numel() > 0 ? sizes.size() : 0; dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    const int inner = layout.dims - 1;
    if (inner >= 0 && strides[dim] == layout.sizes[inner] * layout.strides[inner]) {
      layout.sizes[inner] *= sizes[dim];
      continue;
    }
    require(layout.dims < Layout::kMaxDims, input.name, " has more than ", Layout::kMaxDims,
            " separately strided dimensions; make it contiguous");
    layout.sizes[layout.dims] = sizes[dim];
    layout.strides[layout.dims++] = strides[dim];
  }
  return layout.dims > 0 ? layout : Layout{1, {1}, {1}};
}

Mapping describe_input(const Named& input) {
  return {input.tensor.data_ptr(), nullptr, input.tensor.numel(), merged_layout(input)};
}

Mapping describe(const Named& input, const Named& output) {
  require(output.tensor.sizes().equals(input.tensor.sizes()), output.name,
          " must have the shape of ", input.name, ": ", ShapeOf{output.tensor}, " against ",
          ShapeOf{input.tensor});
  require(output.tensor.is_contiguous(), output.name, " must be contiguous");
  Mapping mapping = describe_input(input);
  mapping.output = output.tensor.data_ptr();
  return mapping;
}

float* tensor_scale(const Named& scale) {
  require_float32(scale.tensor, scale.name);
  require(scale.tensor.numel() == 1, scale.name, " must have 1 element, not shape ",
          ShapeOf{scale.tensor});
  return static_cast<float*>(scale.tensor.data_ptr());
}

void run_dynamic(const Named& x, const Mapping& mapping, const Named& scale, Fp8Type fp8_type,
                 int device) {
  DynamicScaleParams params{tensor_scale(scale), nullptr, mapping, float_type_of(x.tensor, x.name),
                            fp8_type};
  // Torch's allocator keeps this apart from other streams' memory and alive in a captured graph.
  const Tensor scratch =
      torch::stable::new_empty(x.tensor, {kDynamicScratchSize}, ScalarType::Float);
  params.scratch = static_cast<float*>(scratch.data_ptr());
  run(quantize_dynamic, params, device);
}

void run_quantize(const Named& x, const Named& q, const Named& scale, bool is_static) {
  const int device = require_one_gpu({x, q, scale});
  const Fp8Type fp8_type = fp8_type_of(q.tensor.scalar_type(), q.name);
  const Mapping mapping = describe(x, q);
  if (!is_static) return run_dynamic(x, mapping, scale, fp8_type, device);
  run(quantize_static, {tensor_scale(scale), mapping, float_type_of(x.tensor, x.name), fp8_type},
      device);
}

void quantize_op(Tensor x, Tensor scale, Tensor q) {
  run_quantize({"x", x}, {"q", q}, {"scale", scale}, true);
}

void quantize_dynamic_op(Tensor x, Tensor q, Tensor scale) {
  run_quantize({"x", x}, {"q", q}, {"scale", scale}, false);
}

void per_tensor_quant_fp8_op(Tensor input, Tensor output_q, Tensor output_s, bool is_static) {
  run_quantize({"input", input}, {"output_q", output_q}, {"output_s", output_s}, is_static);
}

void compute_scale_op(Tensor x, ScalarType fp8_dtype, Tensor scale) {
  const int device = require_one_gpu({{"x", x}, {"scale", scale}});
  run_dynamic({"x", x}, describe_input({"x", x}), {"scale", scale},
              fp8_type_of(fp8_dtype, "fp8_dtype"), device);
}

void dequantize_op(Tensor q, Tensor scale, Tensor x) {
  const int device = require_one_gpu({{"q", q}, {"x", x}, {"scale", scale}});
  run(dequantize,
      {tensor_scale({"scale", scale}), describe({"q", q}, {"x", x}), float_type_of(x, "x"),
       fp8_type_of(q.scalar_type(), "q")},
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
