cmake_minimum_required(VERSION 3.18)
project(qonnx_kernels LANGUAGES CXX)

add_library(qonnx_kernels MODULE
  cpu/code_arithmetic.cc
  cpu/conv/dense.cc
  cpu/conv/depthwise.cc
  cpu/dispatch.cc
  cpu/isa/portable.cc
  ops/register.cc
)
target_include_directories(qonnx_kernels PRIVATE .)
target_compile_features(qonnx_kernels PRIVATE cxx_std_17)
set_target_properties(qonnx_kernels PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
)
# A fused multiply-add rounds once where the ONNX graph rounds twice, which changes bits.
# Without trapping math the compiler may vectorize the portable comparisons; no value changes.
set(QONNX_FLAGS -Wall -Wextra -ffp-contract=off -fno-trapping-math)
target_compile_options(qonnx_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${QONNX_FLAGS}>")

function(add_instruction_set name)
  target_sources(qonnx_kernels PRIVATE cpu/isa/${name}.cc)
  set_source_files_properties(cpu/isa/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(qonnx_kernels PRIVATE QONNX_X86)
  set(AVX2 -mavx2 -mfma)
  # GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
  set(AVX512 -mavx512f -mavx512bw -mavx512vl -Wno-uninitialized
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx2_table ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_table ${AVX512})
  add_instruction_set(avx512vnni ${AVX512} -mavx512vnni)
  add_instruction_set(avx512vbmi_table ${AVX512} -mavx512vbmi)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles(
    "int main() { asm(\"{vex} vpdpbusd %ymm0, %ymm0, %ymm0\"); }" QONNX_ASSEMBLES_AVXVNNI)
  if(QONNX_ASSEMBLES_AVXVNNI)
    target_compile_definitions(qonnx_kernels PRIVATE QONNX_AVXVNNI)
    add_instruction_set(avxvnni ${AVX2})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
endif()

option(QONNX_EMULATE_CUDA "For tests: run the CUDA kernels' bodies on the host" OFF)
if(QONNX_EMULATE_CUDA)
  target_sources(qonnx_kernels PRIVATE tests/emulated_grid.cc)
else()
  include(cuda/build.cmake)
endif()

# Built only when asked for by name.
find_package(Threads REQUIRED)
add_executable(qonnx_host EXCLUDE_FROM_ALL tests/host/main.cc)
target_include_directories(qonnx_host PRIVATE .)
target_compile_features(qonnx_host PRIVATE cxx_std_17)
target_link_libraries(qonnx_host PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS qonnx_kernels LIBRARY DESTINATION qonnx_runtime)
