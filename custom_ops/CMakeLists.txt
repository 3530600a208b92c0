cmake_minimum_required(VERSION 3.18)
project(qonnx_kernels LANGUAGES CXX)

# A kernel family is a folder of cpu/. Its microkernels.cc is compiled once for each target below,
# and its other sources once.
set(QONNX_FAMILIES gemm conv pointwise pooling layout linear attention norm formula)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
# A fused multiply-add rounds once where the ONNX graph rounds twice, which changes bits.
# Without trapping math the compiler may vectorize the portable comparisons; no value changes.
set(QONNX_FLAGS -Wall -Wextra -ffp-contract=off -fno-trapping-math)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${QONNX_FLAGS}>")

option(QONNX_EMULATE_AMX "For tests: run the AMX tile on any CPU, as QONNX_ISA=emulatedamx" OFF)
if(QONNX_EMULATE_AMX)
  add_compile_definitions(QONNX_EMULATE_AMX)
endif()

add_library(qonnx_kernels SHARED cpu/isa/instruction_set.cc ops/register.cc)
foreach(family ${QONNX_FAMILIES})
  file(GLOB sources CONFIGURE_DEPENDS cpu/${family}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/microkernels.cc$")
  target_sources(qonnx_kernels PRIVATE ${sources})
  list(APPEND microkernels cpu/${family}/microkernels.cc)
endforeach()

# The arguments after the name are compiler flags.
function(add_cpu_target name)
  add_library(microkernels_${name} OBJECT ${microkernels})
  target_compile_definitions(microkernels_${name} PRIVATE QONNX_COMPILE_${name})
  # With these passes, GCC copies and spills the sums of a tile at every step.
  target_compile_options(microkernels_${name} PRIVATE ${ARGN}
    "$<$<CXX_COMPILER_ID:GNU>:-fno-gcse;-fno-forward-propagate;-fno-predictive-commoning>")
  target_link_libraries(qonnx_kernels PRIVATE microkernels_${name})
  target_compile_definitions(qonnx_kernels PRIVATE QONNX_TARGET_${name})
endfunction()

function(add_table_loop name)
  target_sources(qonnx_kernels PRIVATE cpu/isa/${name}_table.cc)
  set_source_files_properties(cpu/isa/${name}_table.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

add_cpu_target(PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  # GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
  set(avx512_flags -mavx512f -mavx512bw -mavx512vl -Wno-uninitialized
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_cpu_target(AVX2 ${avx2_flags})
  add_cpu_target(AVX512 ${avx512_flags})
  add_cpu_target(AVX512VNNI ${avx512_flags} -mavx512vnni)
  add_table_loop(avx2 ${avx2_flags})
  add_table_loop(avx512 ${avx512_flags})
  add_table_loop(avx512vbmi ${avx512_flags} -mavx512vbmi)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles(
    "int main() { asm(\"{vex} vpdpbusd %ymm0, %ymm0, %ymm0\"); }" QONNX_ASSEMBLES_AVXVNNI)
  if(QONNX_ASSEMBLES_AVXVNNI)
    add_cpu_target(AVXVNNI ${avx2_flags})
  endif()
  check_cxx_source_compiles(
    "int main() { asm(\"tdpbusd %tmm2, %tmm1, %tmm0\"); }" QONNX_ASSEMBLES_AMX)
  if(QONNX_ASSEMBLES_AMX)
    add_compile_definitions(QONNX_ASSEMBLES_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # GCC would move the loads of a whole loop to its top, and spill the sums to make room.
  add_cpu_target(NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_table_loop(neon)
endif()

option(QONNX_EMULATE_CUDA "For tests: run the CUDA kernels' bodies on the host" OFF)
if(QONNX_EMULATE_CUDA)
  target_sources(qonnx_kernels PRIVATE tests/emulation/block.cc tests/emulation/grid.cc)
else()
  include(cuda/build.cmake)
endif()

# Built only when asked for by name.
find_package(Threads REQUIRED)
add_executable(qonnx_host EXCLUDE_FROM_ALL tests/host/main.cc)
target_link_libraries(qonnx_host PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(FILES $<TARGET_FILE:qonnx_kernels> DESTINATION qonnx_runtime)
