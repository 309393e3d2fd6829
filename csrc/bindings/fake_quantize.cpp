// Round trips through FP8, fp16 and FP4, and the derivative of the last.
#include <torch/csrc/stable/library.h>

#include <cmath>

#include "bindings/mapping.h"
#include "bindings/matrix.h"
#include "kernels/fp4/fp4_dge.h"

namespace kvq {
namespace {

Minifloat format_through(ScalarType type) {
  if (type == ScalarType::Half) return kFloat16;
  require(type == ScalarType::Float8_e4m3fn || type == ScalarType::Float8_e5m2,
          "through must be float16 or FP8 (on NVIDIA GPUs: float8_e4m3fn or float8_e5m2), not ",
          type);
  return minifloat_of(fp8_type_of(type, "through"));
}

void round_trip(const Tensor& x, const Tensor* scale, const Minifloat& format, const Tensor& y,
                bool is_static) {
  const Named input{"x", x}, output{"y", y};
  const int device = check_matrices(input, &output, scale);
  const MatrixParams params{x.size(0),
                            x.size(1),
                            describe_floats(input),
                            describe_floats(output),
                            describe_scale(scale),
                            Conversion::kRoundTrip,
                            {},
                            format};
  if (is_static) return run_static_matrix(params, device);
  if (scale->numel() != 1) return run_dynamic_matrix(params, *scale, device);

  // A maximum is the same in any order, so it may as well be memory's.
  const Tensor in_order = is_column_major(x) ? torch::stable::transpose(x, 0, 1) : x;
  run_dynamic_mapping({"x", in_order}, nullptr, {"scale", *scale}, {}, format);
  run_static_matrix(params, device);
}

void fake_quantize_op(Tensor x, std::optional<Tensor> scale, ScalarType through, Tensor y) {
  round_trip(x, pointer_to(scale), format_through(through), y, true);
}

void fake_quantize_dynamic_op(Tensor x, Tensor scale, ScalarType through, Tensor y) {
  round_trip(x, &scale, format_through(through), y, false);
}

void quantize_fp4_op(Tensor x, std::optional<Tensor> scale, bool ties_up, Tensor y) {
  round_trip(x, pointer_to(scale), fp4_minifloat(ties_up), y, true);
}

void quantize_fp4_dynamic_op(Tensor x, Tensor scale, bool ties_up, Tensor y) {
  round_trip(x, &scale, fp4_minifloat(ties_up), y, false);
}

void fp4_dge_op(Tensor x, std::optional<Tensor> scale, std::optional<Tensor> gradient, double k,
                double clamp_max, Tensor y) {
  require(k > 0 && std::isfinite(k), "k must be positive and finite, not ", k);
  require(clamp_max > 0, "clamp_max must be positive, not ", clamp_max);
  const Named input{"x", x}, output{"y", y};
  const int device = check_matrices(input, &output, pointer_to(scale));
  const auto like_x = [&](const Named& other) {
    require_one_gpu({input, other});
    require_same_shape(input, other);
    require(other.tensor.scalar_type() == x.scalar_type(), other.name, " must have the dtype of x");
    return describe_floats(other);
  };
  DgeParams params{x.size(0),
                   x.size(1),
                   describe_floats(input),
                   like_x(output),
                   describe_scale(pointer_to(scale)),
                   gradient ? like_x({"gradient", *gradient}) : Matrix{},
                   float(1 / k - 1),
                   float(1 / k),
                   float(clamp_max)};
  arrange(params, params.gradient);
  run(fp4_dge, params, device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvq, CUDA, library) {
  library.impl("fake_quantize", TORCH_BOX(&fake_quantize_op));
  library.impl("fake_quantize_dynamic", TORCH_BOX(&fake_quantize_dynamic_op));
  library.impl("quantize_fp4", TORCH_BOX(&quantize_fp4_op));
  library.impl("quantize_fp4_dynamic", TORCH_BOX(&quantize_fp4_dynamic_op));
  library.impl("fp4_dge", TORCH_BOX(&fp4_dge_op));
}

}  // namespace kvq
