// Describes a tensor of any layout to the kernels that give it one scale.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "bindings/checks.h"
#include "bindings/run.h"
#include "kernels/quantize/dynamic_scale.h"

namespace kvq {

inline Layout merged_layout(const Named& input) {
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

inline Mapping describe_mapping(const Named& input, const Named* output = nullptr) {
  if (output) {
    require_same_shape(input, *output);
    require(output->tensor.is_contiguous(), output->name, " must be contiguous");
  }
  return {input.tensor.data_ptr(), output ? output->tensor.data_ptr() : nullptr,
          input.tensor.numel(), merged_layout(input)};
}

inline Scalar describe_scalar(const Named& scale) {
  return {scale.tensor.data_ptr(), float_type_of(scale.tensor, scale.name)};
}

// Writes the tensor's scale for `format`, and quantises into `q`, if there is one.
inline void run_dynamic_mapping(const Named& x, const Named* q, const Named& scale,
                                Fp8Type fp8_type, const Minifloat& format) {
  const int device = require_one_gpu({x, q ? *q : x, scale});
  DynamicScaleParams params{describe_scalar(scale),          nullptr,  describe_mapping(x, q),
                            float_type_of(x.tensor, x.name), fp8_type, format};
  // Torch's allocator keeps this apart from other streams' memory and alive in a captured graph.
  const Tensor scratch =
      torch::stable::new_empty(x.tensor, {kDynamicScratchSize}, ScalarType::Float);
  params.scratch = static_cast<float*>(scratch.data_ptr());
  run(quantize_dynamic, params, device);
}

}  // namespace kvq
