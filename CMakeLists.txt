cmake_minimum_required(VERSION 3.25)
project(kvq LANGUAGES NONE)

# tools/kvq_build.py sets these where the kernels are to be built.
if(NOT KVQ_TORCH_DIR)
  message(WARNING "kvq: building without CUDA kernels; `kvq doctor` explains how to get them.")
  return()
endif()

# Machine code for every supported card that this nvcc knows, and Hopper's PTX for later ones.
if(NOT KVQ_CUDA_ARCHS OR KVQ_CUDA_ARCHS STREQUAL "all")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known
                  COMMAND_ERROR_IS_FATAL ANY)
  set(KVQ_CUDA_ARCHS 90-virtual)
  foreach(arch 80 89 90 100 120)
    if(known MATCHES "sm_${arch}")
      list(APPEND KVQ_CUDA_ARCHS ${arch}-real)
    endif()
  endforeach()
endif()
# Hopper's machine code includes the instructions that it alone has.
list(TRANSFORM KVQ_CUDA_ARCHS REPLACE "^90$" "90-real;90-virtual")
string(REPLACE 90-real 90a-real KVQ_CUDA_ARCHS "${KVQ_CUDA_ARCHS}")
set(CMAKE_CUDA_ARCHITECTURES ${KVQ_CUDA_ARCHS})
enable_language(CXX CUDA)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cu csrc/*.cpp)
add_library(kvq_kernels MODULE ${sources})
set_target_properties(kvq_kernels PROPERTIES
  CXX_STANDARD 20 CUDA_STANDARD 17
  CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY Static SKIP_BUILD_RPATH ON)
target_include_directories(kvq_kernels PRIVATE csrc)
target_include_directories(kvq_kernels SYSTEM PRIVATE
  ${KVQ_TORCH_DIR}/include ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# Torch's stable ABI as of 2.10, so that one library serves every later torch.
target_compile_definitions(kvq_kernels PRIVATE USE_CUDA TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(kvq_kernels PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>
  $<$<COMPILE_LANGUAGE:CUDA>:--threads=0 -Xfatbin=-compress-all>)

# libtorch.so must stay NEEDED: on a CUDA torch, it is what resolves the weak stream symbol.
target_link_directories(kvq_kernels PRIVATE ${KVQ_TORCH_DIR}/lib)
target_link_libraries(kvq_kernels PRIVATE -Wl,--no-as-needed torch torch_cpu -Wl,--as-needed)
target_link_options(kvq_kernels PRIVATE -Wl,--exclude-libs,ALL)

install(TARGETS kvq_kernels LIBRARY DESTINATION kvq_plugin)
# So that a card which the library lacks is told apart before any launch.
file(WRITE ${CMAKE_BINARY_DIR}/libkvq_kernels.archs "${KVQ_CUDA_ARCHS}")
install(FILES ${CMAKE_BINARY_DIR}/libkvq_kernels.archs DESTINATION kvq_plugin)
