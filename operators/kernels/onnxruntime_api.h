// The few parts of ONNX Runtime's C API that the operators use, as of its version 17.
//
// No Python package ships its header. The API is a table of functions that only ever grows, so
// each is named here by its slot in onnxruntime_c_api.h.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace ort {

constexpr uint32_t kVersion = 17;
constexpr int kInvalidArgument = 2;                // OrtErrorCode
constexpr int kFloat = 1, kUint8 = 2, kInt32 = 6;  // ONNXTensorElementDataType

using Status = void*;  // Null is success.
using Handle = void*;  // Any of its opaque types.
struct Api;

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);  // 1 is optional.
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void *GetVariadicInputMinArity, *GetVariadicInputHomogeneity;
  void *GetVariadicOutputMinArity, *GetVariadicOutputHomogeneity;
  Status (*CreateKernelV2)(const CustomOp*, const Api*, Handle info, void** kernel);
  Status (*KernelComputeV2)(void* kernel, Handle context);
  void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
};

template <int Slot, class Result, class... Arguments>
struct Function {
  Result operator()(const Api* api, Arguments... arguments) const {
    return reinterpret_cast<Result (*const*)(Arguments...)>(api)[Slot](arguments...);
  }
};

constexpr Function<0, Status, int, const char*> CreateStatus;
constexpr Function<26, Status, const char*, Handle*> CreateCustomOpDomain;
constexpr Function<27, Status, Handle, const CustomOp*> CustomOpDomain_Add;
constexpr Function<28, Status, Handle, Handle> AddCustomOpDomain;
constexpr Function<51, Status, Handle, void**> GetTensorMutableData;
constexpr Function<61, Status, Handle, size_t*> GetDimensionsCount;
constexpr Function<62, Status, Handle, int64_t*, size_t> GetDimensions;
constexpr Function<65, Status, Handle, Handle*> GetTensorTypeAndShape;
constexpr Function<85, Status, Handle, const char*, float*> KernelInfoGetAttribute_float;
constexpr Function<86, Status, Handle, const char*, int64_t*> KernelInfoGetAttribute_int64;
constexpr Function<90, Status, Handle, size_t, Handle*> KernelContext_GetInput;
constexpr Function<91, Status, Handle, size_t, const int64_t*, size_t, Handle*>
    KernelContext_GetOutput;
constexpr Function<93, void, Status> ReleaseStatus;
constexpr Function<99, void, Handle> ReleaseTensorTypeAndShapeInfo;
constexpr Function<230, Status, Handle, size_t*> KernelInfo_GetInputCount;
constexpr Function<238, Status, Handle, const char*, char*, size_t*> GetSessionConfigEntry;
constexpr Function<249, Status, Handle, size_t, int*, Handle*> KernelInfoGetConstantInput_tensor;
constexpr Function<274, Status, Handle, void (*)(void*, size_t), size_t, size_t, void*>
    KernelContext_ParallelFor;

}  // namespace ort
