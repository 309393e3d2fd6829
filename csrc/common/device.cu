#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "common/device.h"

namespace kvq {
namespace {

struct Device {
  DeviceTraits traits;
  bool is_under_mps;
};

// Its limit of threads tells the host whether the loaded code is sm_90a's.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__launch_bounds__(1)
#endif
    __global__ void probe_kernel() {
}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  cudaDeviceGetAttribute(&value, name, device);
  return value;
}

const Device& query_once(int device) {
  constexpr int kMaxDevices = 128;  // torch's device index is an int8
  static std::array<Device, kMaxDevices> devices;
  static std::array<std::once_flag, kMaxDevices> queried;
  std::call_once(queried[device], [device] {
    // Ask about the code, not the card: a newer card may be running older PTX.
    cudaFuncAttributes code{};
    cudaFuncGetAttributes(&code, probe_kernel);
    devices[device] = {
        {std::max(attribute(cudaDevAttrMultiProcessorCount, device), 1),
         attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device), code.ptxVersion >= 90,
         attribute(cudaDevAttrCooperativeLaunch, device) != 0, code.maxThreadsPerBlock == 1},
        attribute(cudaDevAttrMpsEnabled, device) != 0};
  });
  return devices[device];
}

// Looked up at run time, so that the library loads where there is no driver.
// Null under drivers before 12.4, which have no green contexts.
auto find_green_context_query() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuStreamGetGreenCtx", &function, 12040, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuStreamGetGreenCtx", &function, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuStreamGetGreenCtx)>(function);
}

const DeviceTraits* simulated = nullptr;

}  // namespace

DeviceTraits device_traits(int device) {
  const DeviceTraits& real = query_once(device).traits;
  if (!simulated) return real;
  return {simulated->multiprocessors,
          std::min(simulated->shared_bytes_per_block, real.shared_bytes_per_block),
          simulated->has_clusters && real.has_clusters,
          simulated->has_cooperative_launch && real.has_cooperative_launch,
          simulated->has_wgmma && real.has_wgmma};
}

bool is_partitioned(DeviceStream stream) {
  if (query_once(stream.device).is_under_mps) return true;
  static const auto green_context_of = find_green_context_query();
  CUgreenCtx context = nullptr;
  return green_context_of && green_context_of(stream.handle, &context) == CUDA_SUCCESS && context;
}

}  // namespace kvq

// For tests only: launches take the paths of a card with these traits, until this is given null.
// The caller keeps them alive. No feature is added that the real card or the loaded code lacks.
extern "C" __attribute__((visibility("default"))) void kvq_simulate_device(
    const kvq::DeviceTraits* traits) {
  kvq::simulated = traits;
}
