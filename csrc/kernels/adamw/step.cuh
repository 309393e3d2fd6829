// One warp's AdamW step. kvq_plugin/training/adamw_reference.py is the specification.
// Every operation names its rounding, so that the compiler fuses none that the reference cannot.
#pragma once

#include "kernels/adamw/slice.cuh"

namespace kvq {

struct Rule {
  float lr, beta1, gain1, beta2, gain2, eps, weight_decay;  // a gain is 1 - beta
};

struct Job {
  AdamWTensor tensor;
  float correction1, correction2;  // 1 - beta1^t, and sqrt(1 - beta2^t)
  uint32_t dither;                 // of element 0
  // Aligned, with an eps and betas that keep a moderate v's denominator in [2^-80, 2^31].
  bool suits_fast_path;
};

// Whether these moments are within the ranges of Divisor and gained_sqrt.
__device__ inline bool are_moderate(Range m, Range v) {
  return (max(m.high, v.high) <= __float_as_uint(0x1p40f)) &
         (m.low - 1 >= __float_as_uint(0x1p-90f));
}

template <bool kFast>
__device__ float direction(float m, float v, const Rule& rule, const Job& job) {
  const auto denominator = [&](float root) {
    return __fmul_rn(__fadd_rn(root, rule.eps), job.correction1);
  };
  if constexpr (kFast) {
    const Divisor correction2(__fmul_rn(job.correction2, kRootGain));
    return m / Divisor(denominator(gained_sqrt(v) / correction2));
  } else {
    return __fdiv_rn(m, denominator(__fdiv_rn(__fsqrt_rn(v), job.correction2)));
  }
}

// VectorScales the warp's groups, from `group` on. The fast path refuses extreme moments: it then
// writes nothing and returns false.
template <typename T, typename FirstCodec, typename SecondCodec, bool kFast>
__device__ bool step_groups(const Rule& rule, const Job& job, int64_t group) {
  constexpr int kWidth = kFast ? kVectorWidth<T> : 4;
  using Values = Slice<T, kWidth, kFast>;
  using Codes = Slice<uint8_t, kWidth, kFast>;
  constexpr int kSize = Values::kSize;

  const AdamWTensor& tensor = job.tensor;
  const int lane = threadIdx.x % kLanesPerGroup<kFast>;
  group += threadIdx.x % kWarpSize / kLanesPerGroup<kFast>;
  const int64_t first = group * kAdamWGroupSize + lane * kWidth, left = tensor.count - first;
  T* param = static_cast<T*>(tensor.param) + first;
  auto* v_scales = static_cast<typename SecondCodec::Scale*>(tensor.v_scale);

  // Issue every load before the first use.
  const auto m_scale = tensor.m_scale[group];
  const auto v_scale = v_scales[group];
  Codes m_codes(tensor.m + first, left), v_codes(tensor.v + first, left);
  const Values grads(static_cast<const T*>(tensor.grad) + first, left);
  Values values(param, left);

  // Update the moments. Where one is not finite, m keeps a NaN and v a 0, which no range sees.
  float m[kSize], v[kSize];
#pragma unroll
  for (int i = 0; i < kSize; i += 4) {
    FirstCodec::decode(m_codes.word(i), m_scale, m + i);
    SecondCodec::decode(v_codes.word(i), v_scale, v + i);
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const float g = grads.as_float(i);
    m[i] = __fadd_rn(__fmul_rn(rule.beta1, m[i]), __fmul_rn(rule.gain1, g));
    v[i] = __fadd_rn(__fmul_rn(rule.beta2, v[i]), __fmul_rn(__fmul_rn(rule.gain2, g), g));
    m[i] = __fmaf_rn(v[i], 0.0f, m[i]);
    if (isnan(m[i])) v[i] = 0.0f;
  }
  const Range m_range = range_of(m), v_range = range_of(v);

  // Update the parameters from the unrounded moments. This comes before the exit below, or else
  // the compiler would delay their load until after it.
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const float p = values.as_float(i);
    const float pull =
        __fadd_rn(direction<kFast>(m[i], v[i], rule, job), __fmul_rn(rule.weight_decay, p));
    values.set(i, static_cast<T>(__fsub_rn(p, __fmul_rn(rule.lr, pull))));
  }
  const bool is_exact = !kFast || __all_sync(~0u, are_moderate(m_range, v_range));
  if (!is_exact) return false;
  values.store(param, left);

  // Round and store the moments.
  const FirstCodec m_codec(across_group<kFast>(m_range));
  const SecondCodec v_codec(across_group<kFast>(v_range));
#pragma unroll
  for (int i = 0; i < kSize; i += 4) {
    const uint32_t dither = job.dither + (uint32_t(first) + Codes::offset_of(i)) * kIndexStride;
    m_codes.set_word(i, m_codec.encode(m + i, dither));
    v_codes.set_word(i, v_codec.encode(v + i, dither));
  }
  m_codes.store(tensor.m + first, left);
  v_codes.store(tensor.v + first, left);
  if (lane == 0) {
    tensor.m_scale[group] = m_codec.scale();
    v_scales[group] = v_codec.scale();
  }
  return true;
}

}  // namespace kvq
