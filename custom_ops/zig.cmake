# A CMake toolchain file: compile with the Clang in PyPI's ziglang, for the platform of the wheel
# that the environment variable QONNX_PLATFORM names. .ci/build-wheels uses it.
set(platform $ENV{QONNX_PLATFORM})
if(platform MATCHES "^manylinux_2_([0-9]+)_(x86_64|aarch64)$")
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_2})
  set(triple ${CMAKE_MATCH_2}-linux-gnu.2.${CMAKE_MATCH_1})
  # Zig gives a library no way to withdraw its exit handlers, so it must never be unloaded.
  set(CMAKE_SHARED_LINKER_FLAGS_INIT -Wl,-z,nodelete)
elseif(platform MATCHES "^macosx_([0-9]+)_0_arm64$")
  set(triple aarch64-macos.${CMAKE_MATCH_1}.0)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_SYSTEM_PROCESSOR arm64)
  # CMake insists on one, though nothing here calls it.
  set(CMAKE_INSTALL_NAME_TOOL false)
elseif(platform STREQUAL win_amd64)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
  set(triple x86_64-windows-gnu)
else()
  message(FATAL_ERROR "QONNX_PLATFORM is '${platform}'. See .ci/build-wheels for its values.")
endif()

# Zig compiles its C++ library anew for each way of optimizing, which takes minutes. So these flags
# are part of the command, where they also reach the program by which CMake identifies it.
set(CMAKE_CXX_COMPILER python-zig c++ -target ${triple} -O3 -g0 -s)
# Its linker writes no dependency file.
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
