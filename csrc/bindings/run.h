// Runs a kernel on torch's current stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <stdexcept>
#include <string>

#include "common/types.h"

// Only CUDA builds of torch define this. As a weak symbol it lets the library load on the others.
#pragma weak aoti_torch_get_current_cuda_stream

namespace kvq {

template <typename Params>
void run(cudaError_t (*kernel)(const Params&, DeviceStream), const Params& params, int device) {
  if (aoti_torch_get_current_cuda_stream == nullptr) {
    throw std::runtime_error("kvq found no CUDA support in the loaded torch; run `kvq doctor`");
  }
  const torch::stable::accelerator::DeviceGuard guard(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  const cudaError_t status = kernel(params, {device, static_cast<cudaStream_t>(stream)});
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("kvq could not launch its kernel: ") +
                             cudaGetErrorString(status) + "; run `kvq doctor`");
  }
}

}  // namespace kvq
