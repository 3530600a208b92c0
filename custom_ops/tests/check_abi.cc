// Compiles only if abi/ort_abi.h agrees with onnxruntime's own header: every slot's position,
// every signature, every field and every constant.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "abi/ort_abi.h"

namespace qonnx::abi {

// Spells one of our types with onnxruntime's names.
template <typename T>
struct Real {
  using type = T;
};
template <typename T>
using RealType = typename Real<T>::type;
template <typename T>
struct Real<T*> {
  using type = RealType<T>*;
};
template <typename T>
struct Real<const T> {
  using type = const RealType<T>;
};
template <typename Result, typename... Arguments>
struct Real<Result(Arguments...)> {
  using type = RealType<Result>(RealType<Arguments>...);
};

#define SAME_TYPE(ours, theirs) \
  template <>                   \
  struct Real<ours> {           \
    using type = theirs;        \
  };
SAME_TYPE(Api, OrtApi)
SAME_TYPE(CustomOp, OrtCustomOp)
SAME_TYPE(Domain, OrtCustomOpDomain)
SAME_TYPE(ElementType, ONNXTensorElementDataType)
SAME_TYPE(ErrorCode, OrtErrorCode)
SAME_TYPE(KernelContext, OrtKernelContext)
SAME_TYPE(KernelInfo, OrtKernelInfo)
SAME_TYPE(MemoryType, OrtMemType)
SAME_TYPE(Presence, OrtCustomOpInputOutputCharacteristic)
SAME_TYPE(SessionOptions, OrtSessionOptions)
SAME_TYPE(ShapeContext, OrtShapeInferContext)
SAME_TYPE(Status, OrtStatus)
SAME_TYPE(TensorInfo, OrtTensorTypeAndShapeInfo)
SAME_TYPE(Value, OrtValue)

// Convertible rather than equal, since onnxruntime's pointers are also noexcept.
#define CHECK_SLOT(index, name, ...)                                     \
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*), #name); \
  static_assert(std::is_convertible_v<decltype(OrtApi::name), RealType<__VA_ARGS__>*>, #name);
QONNX_API_SLOTS(CHECK_SLOT)

#define CHECK_FIELD(ours, theirs, name)                                 \
  static_assert(offsetof(ours, name) == offsetof(theirs, name), #name); \
  static_assert(std::is_convertible_v<decltype(theirs::name), RealType<decltype(ours::name)>>);
#define CHECK_OP_FIELD(name) CHECK_FIELD(CustomOp, OrtCustomOp, name)
CHECK_FIELD(ApiBase, OrtApiBase, GetApi)
CHECK_FIELD(ApiBase, OrtApiBase, GetVersionString)
CHECK_OP_FIELD(version)
CHECK_OP_FIELD(CreateKernel)
CHECK_OP_FIELD(GetName)
CHECK_OP_FIELD(GetExecutionProviderType)
CHECK_OP_FIELD(GetInputType)
CHECK_OP_FIELD(GetInputTypeCount)
CHECK_OP_FIELD(GetOutputType)
CHECK_OP_FIELD(GetOutputTypeCount)
CHECK_OP_FIELD(KernelCompute)
CHECK_OP_FIELD(KernelDestroy)
CHECK_OP_FIELD(GetInputCharacteristic)
CHECK_OP_FIELD(GetOutputCharacteristic)
CHECK_OP_FIELD(GetInputMemoryType)
CHECK_OP_FIELD(GetVariadicInputMinArity)
CHECK_OP_FIELD(GetVariadicInputHomogeneity)
CHECK_OP_FIELD(GetVariadicOutputMinArity)
CHECK_OP_FIELD(GetVariadicOutputHomogeneity)
CHECK_OP_FIELD(CreateKernelV2)
CHECK_OP_FIELD(KernelComputeV2)
CHECK_OP_FIELD(InferOutputShapeFn)
CHECK_OP_FIELD(GetStartVersion)
CHECK_OP_FIELD(GetEndVersion)
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, GetMayInplace), "version 17 ends here");
static_assert(kApiVersion <= ORT_API_VERSION);

#define CHECK_CONSTANT(ours, theirs) \
  static_assert(sizeof(ours) == sizeof(theirs) && int{ours} == int{theirs}, #theirs);
CHECK_CONSTANT(kFail, ORT_FAIL)
CHECK_CONSTANT(kInvalidArgument, ORT_INVALID_ARGUMENT)
CHECK_CONSTANT(kAnyType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)
CHECK_CONSTANT(kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
CHECK_CONSTANT(kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8)
CHECK_CONSTANT(kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8)
CHECK_CONSTANT(kUint16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16)
CHECK_CONSTANT(kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32)
CHECK_CONSTANT(kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16)
CHECK_CONSTANT(kRequired, INPUT_OUTPUT_REQUIRED)
CHECK_CONSTANT(kOptional, INPUT_OUTPUT_OPTIONAL)
CHECK_CONSTANT(kVariadic, INPUT_OUTPUT_VARIADIC)
CHECK_CONSTANT(kHostInput, OrtMemTypeCPUInput)
CHECK_CONSTANT(kDefaultMemory, OrtMemTypeDefault)

}  // namespace qonnx::abi
