# Adds the CUDA kernels to qonnx_kernels if nvcc is there, or if QONNX_CUDA insists.
if(DEFINED ENV{QONNX_CUDA})
  set(QONNX_CUDA $ENV{QONNX_CUDA} CACHE STRING "")
endif()
set(QONNX_CUDA AUTO CACHE STRING "ON, OFF or AUTO")
if(NOT QONNX_CUDA MATCHES "^(ON|OFF|AUTO)$")
  message(FATAL_ERROR "QONNX_CUDA is '${QONNX_CUDA}'. Set it to ON, OFF or AUTO.")
endif()

if(NOT QONNX_CUDA STREQUAL OFF)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(QONNX_CUDA STREQUAL ON AND NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "QONNX_CUDA is ON, but no nvcc works here. Put one on the PATH.")
elseif(QONNX_CUDA STREQUAL OFF OR NOT CMAKE_CUDA_COMPILER)
  target_sources(qonnx_kernels PRIVATE cuda/absent.cc)
  return()
endif()

# Machine code for each generation that this nvcc knows, and PTX of the last for those to come.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
foreach(architecture 75 80 86 89 90 100 110 120)
  if(known MATCHES "compute_${architecture}")
    list(APPEND architectures ${architecture}-real)
    set(newest ${architecture})
  endif()
endforeach()
# An nvcc that builds CMake's empty program may still be too old, or refuse the host's headers.
if(QONNX_CUDA STREQUAL AUTO)
  execute_process(
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -arch=sm_${newest} -I${PROJECT_SOURCE_DIR}
            --options-file=${CMAKE_CURRENT_LIST_DIR}/exact.flags --threads=0
            -c ${CMAKE_CURRENT_LIST_DIR}/launch.cu -o ${CMAKE_CURRENT_BINARY_DIR}/nvcc_trial.o
    RESULT_VARIABLE status ERROR_VARIABLE said OUTPUT_QUIET)
  if(NOT status EQUAL 0)
    message(WARNING "Building without CUDA, since this nvcc fails on our kernels:\n${said}")
    target_sources(qonnx_kernels PRIVATE cuda/absent.cc)
    return()
  endif()
endif()
if(DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} ${newest}-virtual)
endif()
enable_language(CUDA)

target_sources(qonnx_kernels PRIVATE cuda/launch.cu)
set_target_properties(qonnx_kernels PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden
)
# The CPU's own arithmetic: no fused multiply-add, exact division, and subnormals kept.
set(QONNX_CUDA_FLAGS --options-file=${CMAKE_CURRENT_LIST_DIR}/exact.flags --threads=0)
target_compile_options(qonnx_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${QONNX_CUDA_FLAGS}>")
# Our cudart must not meet onnxruntime's.
target_link_options(qonnx_kernels PRIVATE LINKER:--exclude-libs,ALL)
