#include <algorithm>
#include <cmath>

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "kernels/adamw/adamw.h"
#include "kernels/adamw/step.cuh"

namespace kvq {
namespace {

constexpr int kThreads = 128;
constexpr int kGroupsPerWarp = kWarpSize / kLanesPerGroup<true>;
constexpr int kGroupsPerBlock = kThreads / kLanesPerGroup<true>;

// The whole table travels as the kernel's argument, so a step copies and allocates nothing.
struct Batch {
  static constexpr int kCapacity = 384;
  Rule rule;
  int size;
  uint32_t first_block[kCapacity + 1];
  Job jobs[kCapacity];
};
static_assert(sizeof(Batch) <= 32764, "CUDA's limit on a kernel's arguments");

__device__ int job_of_block(const Batch& batch) {
  int job = 0;
  for (int span = batch.size; span > 1; span -= span / 2) {
    if (batch.first_block[job + span / 2] <= blockIdx.x) job += span / 2;
  }
  return job;
}

// The register budgets that measured fastest. 16-bit types have less memory time to hide behind.
template <typename T>
constexpr int kMinBlocks = sizeof(T) == 4 ? 5 : 7;

// A warp takes the fast path if it can, and otherwise steps its groups one at a time.
template <typename T, typename FirstCodec, typename SecondCodec>
__global__ void __launch_bounds__(kThreads, kMinBlocks<T>)
    adamw_kernel(const __grid_constant__ Batch batch) {
  const int index = job_of_block(batch);
  const Job& job = batch.jobs[index];
  const int64_t block = blockIdx.x - batch.first_block[index];
  int64_t group = block * kGroupsPerBlock + threadIdx.x / kWarpSize * kGroupsPerWarp;
  const int64_t end = min((group + kGroupsPerWarp) * kAdamWGroupSize, job.tensor.count);

  const bool is_fast = job.suits_fast_path & (end == (group + kGroupsPerWarp) * kAdamWGroupSize);
  if (is_fast && step_groups<T, FirstCodec, SecondCodec, true>(batch.rule, job, group)) return;
#pragma unroll 1
  for (; group * kAdamWGroupSize < end; ++group) {
    step_groups<T, FirstCodec, SecondCodec, false>(batch.rule, job, group);
  }
}

Rule rule_of(const AdamWParams& params) {
  return {float(params.lr),          float(params.beta1),     float(1 - params.beta1),
          float(params.beta2),       float(1 - params.beta2), float(params.eps),
          float(params.weight_decay)};
}

Job job_of(const AdamWParams::Item& item, const AdamWParams& params) {
  const AdamWTensor& tensor = item.tensor;
  const uintptr_t addresses =
      uintptr_t(tensor.param) | uintptr_t(tensor.grad) | uintptr_t(tensor.m) | uintptr_t(tensor.v);
  const bool is_moderate = params.eps >= 0x1p-60 && params.eps <= 1 &&
                           std::max(params.beta1, params.beta2) <= 1 - 0x1p-20;
  return {tensor, float(1 - std::pow(params.beta1, item.step)),
          float(std::sqrt(1 - std::pow(params.beta2, item.step))),
          uint32_t(item.step) * kStepStride, is_moderate && addresses % kVectorBytes == 0};
}

cudaError_t step_type(FloatType type, const AdamWParams& params, DeviceStream stream) {
  Batch batch;
  batch.rule = rule_of(params);
  batch.size = batch.first_block[0] = 0;
  const auto flush = [&](auto real) {
    using T = decltype(real);
    const auto kernel = params.coat ? adamw_kernel<T, NearestE4M3, NearestE4M3>
                                    : adamw_kernel<T, DitheredE4M3, DitheredGrid>;
    return launch(kernel, {dim3(batch.first_block[batch.size]), dim3(kThreads)}, batch, stream);
  };
  for (const AdamWParams::Item& item : params.items) {
    if (item.type != type || item.tensor.count == 0) continue;
    if (batch.size == Batch::kCapacity) {
      if (const cudaError_t status = dispatch(type, flush)) return status;
      batch.size = 0;
    }
    const int index = batch.size++;
    batch.jobs[index] = job_of(item, params);
    batch.first_block[index + 1] =
        batch.first_block[index] + ceil_div(item.tensor.count, kGroupsPerBlock * kAdamWGroupSize);
  }
  return batch.size > 0 ? dispatch(type, flush) : cudaSuccess;
}

}  // namespace

cudaError_t adamw_step(const AdamWParams& params, DeviceStream stream) {
  for (const FloatType type : {FloatType::kFloat32, FloatType::kBFloat16, FloatType::kFloat16}) {
    if (const cudaError_t status = step_type(type, params, stream)) return status;
  }
  return cudaSuccess;
}

}  // namespace kvq
