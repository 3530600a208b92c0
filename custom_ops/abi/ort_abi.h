// The slice of onnxruntime's stable C ABI that this library uses, at API version 17.
// The onnxruntime wheel ships no headers. tests/check_abi.cc compares this file with the real one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace qonnx::abi {

inline constexpr uint32_t kApiVersion = 17;

struct Api;
struct Domain;
struct KernelContext;
struct KernelInfo;
struct SessionOptions;
struct ShapeContext;
struct Status;
struct TensorInfo;
struct Value;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum ElementType : int {
  kAnyType = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt32 = 6,
  kInt64 = 7,
  kFloat16 = 10
};
enum Presence : int { kRequired = 0, kOptional = 1, kVariadic = 2 };
enum MemoryType : int { kHostInput = -2, kDefaultMemory = 0 };

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* (*CreateKernel)(const CustomOp*, const Api*, const KernelInfo*);
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void (*KernelCompute)(void*, KernelContext*);
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, KernelContext*);
  Status* (*InferOutputShapeFn)(const CustomOp*, ShapeContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

// Api is an append-only table of function pointers; a Slot names one entry by its index.
template <typename Signature>
struct Slot {
  size_t index;

  Signature* In(const Api* api) const {
    Signature* function;
    std::memcpy(&function, reinterpret_cast<const char*>(api) + index * sizeof function,
                sizeof function);
    return function;
  }
};

#define QONNX_API_SLOTS(SLOT)                                                               \
  SLOT(0, CreateStatus, Status*(ErrorCode, const char*))                                    \
  SLOT(2, GetErrorMessage, const char*(const Status*))                                      \
  SLOT(26, CreateCustomOpDomain, Status*(const char*, Domain**))                            \
  SLOT(27, CustomOpDomain_Add, Status*(Domain*, const CustomOp*))                           \
  SLOT(28, AddCustomOpDomain, Status*(SessionOptions*, Domain*))                            \
  SLOT(51, GetTensorMutableData, Status*(Value*, void**))                                   \
  SLOT(61, GetDimensionsCount, Status*(const TensorInfo*, size_t*))                         \
  SLOT(62, GetDimensions, Status*(const TensorInfo*, int64_t*, size_t))                     \
  SLOT(65, GetTensorTypeAndShape, Status*(const Value*, TensorInfo**))                      \
  SLOT(85, KernelInfoGetAttribute_float, Status*(const KernelInfo*, const char*, float*))   \
  SLOT(86, KernelInfoGetAttribute_int64, Status*(const KernelInfo*, const char*, int64_t*)) \
  SLOT(88, KernelContext_GetInputCount, Status*(const KernelContext*, size_t*))             \
  SLOT(89, KernelContext_GetOutputCount, Status*(const KernelContext*, size_t*))            \
  SLOT(90, KernelContext_GetInput, Status*(const KernelContext*, size_t, const Value**))    \
  SLOT(91, KernelContext_GetOutput,                                                         \
       Status*(KernelContext*, size_t, const int64_t*, size_t, Value**))                    \
  SLOT(93, ReleaseStatus, void(Status*))                                                    \
  SLOT(99, ReleaseTensorTypeAndShapeInfo, void(TensorInfo*))                                \
  SLOT(163, KernelInfoGetAttributeArray_int64,                                              \
       Status*(const KernelInfo*, const char*, int64_t*, size_t*))                          \
  SLOT(193, KernelContext_GetGPUComputeStream, Status*(const KernelContext*, void**))       \
  SLOT(249, KernelInfoGetConstantInput_tensor,                                              \
       Status*(const KernelInfo*, size_t, int*, const Value**))                             \
  SLOT(274, KernelContext_ParallelFor,                                                      \
       Status*(const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*))

#define QONNX_DECLARE_SLOT(index, name, ...) inline constexpr Slot<__VA_ARGS__> name{index};
QONNX_API_SLOTS(QONNX_DECLARE_SLOT)
#undef QONNX_DECLARE_SLOT

}  // namespace qonnx::abi
