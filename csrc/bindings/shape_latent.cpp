#include "kernels/shape/shape_latent.h"

#include <torch/csrc/stable/library.h>

#include "bindings/paged_sequences.h"
#include "bindings/run.h"

namespace kvq {
namespace {

LatentShapeParams::Side describe_parts(const Named& latent, const Named& rotary,
                                       const Named& output, const Named& model,
                                       const LatentShapeParams& params) {
  require_head_rows(output);
  const int64_t tokens = output.tensor.size(0), heads = output.tensor.size(1);
  require_like(output, model, tokens, heads, params.width);
  require_like(latent, model, tokens, heads, params.latent_size);
  require_like(rotary, model, tokens, heads, params.width - params.latent_size);
  require(output.tensor.is_contiguous() && tokens * heads <= kMaxCount, output.name,
          " must be contiguous, with under 2^31 rows");
  return {describe_rows(latent, kKvPackWidth), describe_rows(rotary, kKvPackWidth),
          describe_rows(output, kKvPackWidth).data, int(heads), int(tokens * heads)};
}

const float* table(const Named& named, int64_t size, const Named& model) {
  require_one_gpu({model, named});
  require(named.tensor.scalar_type() == ScalarType::Float && named.tensor.dim() == 1 &&
              named.tensor.size(0) == size && named.tensor.is_contiguous(),
          named.name, " must be a contiguous float32 [", size, "]");
  return static_cast<const float*>(named.tensor.data_ptr());
}

void shape_latent_op(Tensor query_latent, Tensor query_rotary, Tensor latent, Tensor rotary,
                     std::optional<Tensor> bias, std::optional<Tensor> gain, Tensor query,
                     Tensor rows) {
  const Named model{"latent", latent};
  const int device = require_one_gpu({model});
  require_head_rows(model);
  require_head_rows({"rows", rows});
  require_readable_heads({"rows", rows}, kRopeWidth);
  require(latent.size(2) % kKvPackWidth == 0, "latent must have a multiple of 8 channels");
  LatentShapeParams params{};
  params.float_type = float_type_of(latent, "latent");
  params.latent_size = latent.size(2);
  params.width = rows.size(2);
  params.query = describe_parts({"query_latent", query_latent}, {"query_rotary", query_rotary},
                                {"query", query}, model, params);
  params.key = describe_parts(model, {"rotary", rotary}, {"rows", rows}, model, params);
  require(bias.has_value() == gain.has_value(), "bias and gain must be given together");
  if (gain) {
    params.bias = table({"bias", *bias}, params.width - params.latent_size, model);
    params.gain = table({"gain", *gain}, 1, model);
  }
  run(shape_latent, params, device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvq, CUDA, library) {
  library.impl("shape_latent", TORCH_BOX(&shape_latent_op));
}

}  // namespace kvq
