cmake_minimum_required(VERSION 3.18)
project(qonnx_kernels LANGUAGES CXX)

add_library(qonnx_kernels MODULE
  cpu/dispatch.cc
  cpu/portable.cc
  ops/hard_activations.cc
  ops/pact.cc
  ops/register.cc
  ops/table.cc
)
target_include_directories(qonnx_kernels PRIVATE .)
target_compile_features(qonnx_kernels PRIVATE cxx_std_17)
set_target_properties(qonnx_kernels PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
)
# A fused multiply-add rounds once where the ONNX graph rounds twice, which changes bits.
# Without trapping math the compiler may vectorize the portable comparisons; no value changes.
target_compile_options(qonnx_kernels PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(qonnx_kernels PRIVATE
    cpu/avx2.cc cpu/avx2_table.cc cpu/avx512.cc cpu/avx512vbmi.cc
  )
  target_compile_definitions(qonnx_kernels PRIVATE QONNX_X86)
  set(AVX512 -mavx512f -mavx512bw -mavx512vl)
  set_source_files_properties(cpu/avx2.cc cpu/avx2_table.cc PROPERTIES COMPILE_OPTIONS -mavx2)
  set_source_files_properties(cpu/avx512.cc PROPERTIES COMPILE_OPTIONS "${AVX512}")
  set_source_files_properties(cpu/avx512vbmi.cc PROPERTIES COMPILE_OPTIONS "${AVX512};-mavx512vbmi")
endif()

install(TARGETS qonnx_kernels LIBRARY DESTINATION qonnx_runtime)
