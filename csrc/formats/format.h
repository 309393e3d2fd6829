// The cache formats and their traits. kvq_plugin/formats has the same ids.
#pragma once

#include "formats/limits.h"

namespace kvq {

enum class FormatId { kE4M3, kE5M2, kKvq4 };
constexpr int kFormatCount = 3;

struct FormatTraits {
  int values_per_byte;
  bool has_vector_scales;  // one fp16 scale for each head and token, under the layer's
};

constexpr FormatTraits traits_of(FormatId format) {
  return format == FormatId::kKvq4 ? FormatTraits{2, true} : FormatTraits{1, false};
}

constexpr FormatId format_of(Fp8Type type) {
  return type == Fp8Type::kE4M3 ? FormatId::kE4M3 : FormatId::kE5M2;
}

}  // namespace kvq
