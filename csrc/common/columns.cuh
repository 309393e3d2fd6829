// One thread's access to a row of a Matrix. A row is cut into tiles of one pack for each
// threadIdx.x.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <algorithm>

#include "common/pack.cuh"
#include "common/types.h"

namespace kvq {

// Whether the matrix, if there is one, is made of whole, aligned packs.
inline bool has_vectors(const Matrix& matrix, int64_t columns, int width, int element_bytes) {
  const int alignment = std::min(width * element_bytes, kVectorBytes);
  const bool is_aligned = matrix.row_stride * element_bytes % alignment == 0 &&
                          reinterpret_cast<uintptr_t>(matrix.data) % alignment == 0;
  return !matrix.data || (matrix.column_stride == 1 && is_aligned && columns % width == 0 &&
                          columns / width <= INT32_MAX);
}

inline bool has_vectors(const Matrix& floats, int64_t columns, int width) {
  return has_vectors(floats, columns, width, bytes_of(floats.type));
}

// A scale that a whole row shares is read alone.
inline bool scale_has_vectors(const Matrix& scale, int64_t columns, int width) {
  return scale.column_stride == 0 || has_vectors(scale, columns, width);
}

template <typename T>
__device__ T* row_start(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.row_stride;
}

// The columns of one thread's pack, where every operand has vectors: neighbours, in one access.
template <int kPackWidth>
class VectorColumns {
 public:
  static constexpr int kWidth = kPackWidth;

  __device__ VectorColumns(int64_t count, uint32_t tile)
      : pack_(tile * blockDim.x + threadIdx.x), packs_(uint64_t(count) / kWidth) {}

  __device__ bool any() const { return pack_ < packs_; }
  __device__ void next_tile() { pack_ += blockDim.x; }

  template <typename T>
  __device__ Pack<T, kWidth> load(const Matrix& matrix, int64_t row) const {
    return load_pack<kWidth>(address<T>(matrix, row));
  }

  template <typename T>
  __device__ void store(const Matrix& matrix, int64_t row, const Pack<T, kWidth>& pack) const {
    store_pack(address<T>(matrix, row), pack);
  }

  // Into shared memory, by the time that wait_for_copies returns.
  template <typename T>
  __device__ void copy(const Matrix& matrix, int64_t row, Pack<T, kWidth>* shared) const {
    __pipeline_memcpy_async(shared, address<T>(matrix, row), sizeof(*shared));
  }

 private:
  template <typename T>
  __device__ T* address(const Matrix& matrix, int64_t row) const {
    return row_start<T>(matrix, row) + uint64_t{pack_} * kWidth;
  }

  uint32_t pack_, packs_;
};

// The same for any width, strides and alignment. The threads' columns interleave, so that a warp's
// accesses to single elements still coalesce. Columns past the end read as 0.
template <int kPackWidth>
class InterleavedColumns {
 public:
  static constexpr int kWidth = kPackWidth;

  __device__ InterleavedColumns(int64_t count, uint32_t tile)
      : first_(uint64_t{tile} * (blockDim.x * kWidth) + threadIdx.x), count_(count) {}

  __device__ bool any() const { return first_ < count_; }
  __device__ void next_tile() { first_ += blockDim.x * kWidth; }

  template <typename T>
  __device__ Pack<T, kWidth> load(const Matrix& matrix, int64_t row) const {
    const auto* at = row_start<WordOf<sizeof(T)>>(matrix, row) + first_ * matrix.column_stride;
    Pack<T, kWidth> pack;
#pragma unroll
    for (int i = 0; i < kWidth; ++i, at += matrix.column_stride * blockDim.x) {
      pack.set(i, contains(i) ? __ldg(at) : WordOf<sizeof(T)>{});
    }
    return pack;
  }

  template <typename T>
  __device__ void store(const Matrix& matrix, int64_t row, const Pack<T, kWidth>& pack) const {
    T* first = row_start<T>(matrix, row) + first_;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (contains(i)) first[i * blockDim.x] = pack.get(i);
    }
  }

  template <typename T>
  __device__ void copy(const Matrix& matrix, int64_t row, Pack<T, kWidth>* shared) const {
    *shared = load<T>(matrix, row);
  }

 private:
  __device__ bool contains(int i) const {
    return i * blockDim.x < uint32_t(min(count_ - first_, int64_t{INT32_MAX}));
  }

  int64_t first_, count_;
};

// The columns for packs of one vector of T.
template <typename T, bool kVectors>
using ColumnsOf = std::conditional_t<kVectors, VectorColumns<kVectorWidth<T>>,
                                     InterleavedColumns<kVectorWidth<T>>>;

__device__ inline void wait_for_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

}  // namespace kvq
