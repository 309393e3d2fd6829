// The ranges and precisions of the narrow float formats.
#pragma once

namespace kvq {

enum class Fp8Type { kE4M3, kE5M2 };

// Enough to round to a format's values without encoding them.
struct Minifloat {
  float max;
  float min_normal;
  float epsilon;    // the distance between neighbours in [1, 2)
  float min_scale;  // the floor that keeps a dynamic scale positive
  bool ties_up;     // toward +Inf, not to even
};

constexpr Minifloat ieee_minifloat(float max, float min_normal, float epsilon) {
  return {max, min_normal, epsilon, 1.0f / (max * 512.0f), false};
}

constexpr Minifloat kE4M3 = ieee_minifloat(448.0f, 0x1p-6f, 0x1p-3f);
constexpr Minifloat kE5M2 = ieee_minifloat(57344.0f, 0x1p-14f, 0x1p-2f);
constexpr Minifloat kFloat16 = ieee_minifloat(65504.0f, 0x1p-14f, 0x1p-10f);

constexpr Minifloat minifloat_of(Fp8Type type) { return type == Fp8Type::kE4M3 ? kE4M3 : kE5M2; }
constexpr Minifloat fp4_minifloat(bool ties_up) { return {6.0f, 1.0f, 0.5f, 0x1p-50f, ties_up}; }

}  // namespace kvq
