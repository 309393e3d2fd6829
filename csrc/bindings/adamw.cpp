#include "kernels/adamw/adamw.h"

#include <torch/csrc/stable/library.h>

#include <cmath>

#include "bindings/checks.h"
#include "bindings/run.h"

namespace kvq {
namespace {

using Tensors = std::vector<Tensor>;

void require_non_negative(double value, const char* name) {
  require(std::isfinite(value) && value >= 0, name, " must be finite and at least 0, not ", value);
}

void require_beta(double value, const char* name) {
  require(value >= 0 && value < 1, name, " must be at least 0 and below 1, not ", value);
}

// Checks the tensors at one position in the lists, and returns their addresses.
struct Position {
  size_t index;
  int device;

  void* address(const Tensors& list, const char* name, int64_t count, ScalarType type,
                bool may_be_bytes = false) const {
    const Tensor& tensor = list[index];
    require(tensor.is_cuda() && tensor.get_device_index() == device, name, '[', index,
            "] must be on the same device as params[0]");
    const ScalarType found = tensor.scalar_type();
    require(found == type || (may_be_bytes && found == ScalarType::Byte), name, '[', index,
            "] must be ", type, ", not ", found);
    require(tensor.numel() == count, name, '[', index, "] must have ", count,
            " elements, not shape ", ShapeOf{tensor});
    require(tensor.is_contiguous(), name, '[', index, "] must be contiguous");
    return tensor.data_ptr();
  }
};

void adamw_step_op(Tensor steps, Tensors params, Tensors grads, Tensors exp_avgs,
                   Tensors exp_avg_scales, Tensors exp_avg_sqs, Tensors exp_avg_sq_scales,
                   double lr, double beta1, double beta2, double eps, double weight_decay,
                   bool coat) {
  require_non_negative(lr, "lr");
  require_non_negative(eps, "eps");
  require_non_negative(weight_decay, "weight_decay");
  require_beta(beta1, "beta1");
  require_beta(beta2, "beta2");
  require(steps.is_cpu() && steps.scalar_type() == ScalarType::Long && steps.dim() == 1 &&
              steps.is_contiguous(),
          "steps must be a contiguous int64 vector on the CPU");
  const size_t size = steps.numel();
  for (const Tensors* list :
       {&params, &grads, &exp_avgs, &exp_avg_scales, &exp_avg_sqs, &exp_avg_sq_scales}) {
    require(list->size() == size, "each list must have one tensor for each of the ", size,
            " steps");
  }
  require(params[0].is_cuda(), "every tensor must be on the same device as params[0]");

  const int device = params[0].get_device_index();
  const ScalarType e4m3 = ScalarType::Float8_e4m3fn;
  const auto* step = static_cast<const int64_t*>(steps.data_ptr());
  AdamWParams all{{}, lr, beta1, beta2, eps, weight_decay, coat};
  all.items.reserve(size);
  for (size_t index = 0; index < size; ++index) {
    require(step[index] >= 1, "steps must be at least 1");
    const FloatType float_type = float_type_of(params[index], "params");
    const ScalarType type = params[index].scalar_type();
    const int64_t count = params[index].numel();
    const int64_t groups = (count + kAdamWGroupSize - 1) / kAdamWGroupSize;
    const Position at{index, device};
    const AdamWTensor tensor{
        at.address(params, "params", count, type),
        at.address(grads, "grads", count, type),
        static_cast<uint8_t*>(at.address(exp_avgs, "exp_avgs", count, e4m3, true)),
        static_cast<uint8_t*>(
            at.address(exp_avg_sqs, "exp_avg_sqs", count, coat ? e4m3 : ScalarType::Byte, true)),
        static_cast<float*>(
            at.address(exp_avg_scales, "exp_avg_scales", groups, ScalarType::Float)),
        at.address(exp_avg_sq_scales, "exp_avg_sq_scales", groups,
                   coat ? ScalarType::Float : ScalarType::Int),
        count};
    all.items.push_back({tensor, float_type, step[index]});
  }
  run(adamw_step, all, device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvq, CUDA, library) {
  library.impl("adamw_step", TORCH_BOX(&adamw_step_op));
}

}  // namespace kvq
