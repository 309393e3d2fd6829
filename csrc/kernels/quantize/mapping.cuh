// Reads and writes a Mapping pack by pack.
#pragma once

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/types.h"

namespace kvq {

struct Position {
  int64_t offset;       // of an element in memory
  int64_t left_in_row;  // elements from it to the end of the innermost dimension
};

__device__ inline Position locate(const Layout& layout, int64_t index) {
  Position position{0, layout.sizes[0] - index % layout.sizes[0]};
#pragma unroll 1
  for (int dim = 0; index > 0; ++dim) {
    const int64_t outer = index / layout.sizes[dim];
    position.offset += (index - outer * layout.sizes[dim]) * layout.strides[dim];
    index = outer;
  }
  return position;
}

// Elements [first, first + kWidth) of any layout. Those past the end are zero.
template <typename T, int kWidth>
__device__ __noinline__ Pack<T, kWidth> gather_pack(const Mapping& mapping, int64_t first) {
  const Layout& layout = mapping.input_layout;
  const auto* input = static_cast<const T*>(mapping.input);
  Position at = locate(layout, first);
  if (layout.strides[0] == 1 && at.left_in_row >= kWidth &&
      is_pack_aligned<kWidth>(input + at.offset)) {
    return load_pack<kWidth>(input + at.offset);
  }
  Pack<T, kWidth> pack{};
#pragma unroll 1
  for (int i = 0; i < kWidth && first + i < mapping.count; ++i) {
    if (at.left_in_row == 0) at = locate(layout, first + i);
    pack.set(i, input[at.offset]);
    at = {at.offset + layout.strides[0], at.left_in_row - 1};
  }
  return pack;
}

// Stores the first `count` elements of a pack, at any alignment.
template <typename T, int kWidth>
__device__ __noinline__ void store_partial_pack(T* address, Pack<T, kWidth> pack, int64_t count) {
  if (count >= kWidth && is_pack_aligned<kWidth>(address)) return store_pack(address, pack);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (i < count) address[i] = pack.get(i);
  }
}

// A run of a Mapping's packs, indexed from its start with 32 bits.
// kDense: both tensors are contiguous, aligned and a whole number of packs.
template <typename In, typename Out, int kWidth, bool kDense>
class PackSpan {
 public:
  using Input = Pack<In, kWidth>;

  __device__ PackSpan(const Mapping& mapping, int64_t first, int count)
      : mapping_(mapping), start_(first * kWidth), count_(count) {}

  __device__ bool contains(int pack) const { return pack < count_; }

  __device__ PackSpan from(int pack) const {
    PackSpan rest = *this;
    rest.start_ += int64_t{pack} * kWidth;
    rest.count_ -= pack;
    return rest;
  }

  // Zeros past the end.
  template <Reuse kReuse = Reuse::kAgain>
  __device__ Input load(int pack) const {
    if (!contains(pack)) return {};
    if constexpr (kDense) {
      return load_pack<kWidth, kReuse>(static_cast<const In*>(mapping_.input) + start_ +
                                       pack * kWidth);
    } else {
      return gather_pack<In, kWidth>(mapping_, start_ + pack * kWidth);
    }
  }

  // Stores `convert(input)`; nothing past the end.
  template <typename Convert>
  __device__ void store(int pack, const Input& input, const Convert& convert) const {
    if (!contains(pack)) return;
    Out* address = static_cast<Out*>(mapping_.output) + start_ + pack * kWidth;
    if constexpr (kDense) {
      store_pack(address, convert(input));
    } else {
      store_partial_pack(address, convert(input), mapping_.count - start_ - pack * kWidth);
    }
  }

  // The span that starts at this thread's first pack, where each block owns `per_block` packs.
  __device__ static PackSpan of_thread(const Mapping& mapping, uint32_t per_block) {
    const int64_t first = uint64_t{blockIdx.x} * per_block;
    const int64_t left = (uint64_t(mapping.count) + kWidth - 1) / kWidth - first;
    return {mapping, first + threadIdx.x, int(min(left, int64_t{per_block})) - int(threadIdx.x)};
  }

 private:
  const Mapping& mapping_;
  int64_t start_;  // in elements
  int count_;      // in packs
};

// Whether the dense access may serve a mapping between FP8 and `float_type`, in either direction.
inline bool is_dense(const Mapping& mapping, FloatType float_type) {
  const auto aligned = [](const void* address) {
    return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
  };
  const int width = kVectorBytes / bytes_of(float_type);
  return mapping.input_layout.dims == 1 && mapping.input_layout.strides[0] == 1 &&
         mapping.count % width == 0 && aligned(mapping.input) && aligned(mapping.output);
}

}  // namespace kvq
