// Turns run-time types and flags into template arguments.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "common/types.h"

namespace kvq {

// Calls `body` with a value of the C++ type that `type` names.
#pragma nv_exec_check_disable
template <typename Body>
__host__ __device__ auto dispatch(FloatType type, Body body) {
  if (type == FloatType::kBFloat16) return body(__nv_bfloat16{});
  if (type == FloatType::kFloat16) return body(__half{});
  return body(float{});
}

template <typename Body>
cudaError_t dispatch(Fp8Type type, Body body) {
  return type == Fp8Type::kE4M3 ? body(__nv_fp8_e4m3{}) : body(__nv_fp8_e5m2{});
}

template <typename Body>
cudaError_t dispatch(bool flag, Body body) {
  return flag ? body(std::true_type{}) : body(std::false_type{});
}

// Calls `body(Float{}, std::bool_constant<flag>{})`.
template <typename Body>
cudaError_t dispatch(FloatType type, bool flag, Body body) {
  return dispatch(type, [&](auto real) {
    return dispatch(flag, [&](auto constant) { return body(real, constant); });
  });
}

// Calls `body(Float{}, Fp8{}, std::bool_constant<flag>{})`.
template <typename Body>
cudaError_t dispatch(FloatType float_type, Fp8Type fp8_type, bool flag, Body body) {
  return dispatch(fp8_type, [&](auto fp8) {
    return dispatch(float_type, flag,
                    [&](auto real, auto constant) { return body(real, fp8, constant); });
  });
}

}  // namespace kvq
