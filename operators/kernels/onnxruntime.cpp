// Registers the kernels as ONNX Runtime operators in the domain "tokenloom".

#include "isa.h"
#include "onnxruntime_api.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define TRY(call) \
  if (Status failure = (call)) return failure

namespace {

using namespace ort;

struct Operator : CustomOp {
  const char* name;
  Kernel Isa::* kernel;
  size_t required_inputs, inputs;
  int input_types[Call::kMaxInputs];
  int64_t threads = 1;  // Of the session that it is registered for.
};

struct Node {
  const Api* api;
  Kernel kernel;
  Attributes attributes;
  int64_t threads;
  size_t inputs = 0;
  // Asking for a shape allocates memory, so those of the weights are read only once.
  Tensor constants[Call::kMaxInputs] = {};
};

struct Run {
  const Api* api;
  Handle context;
  Status status;  // The first failure of a callback.
};

const Operator& self(const CustomOp* op) { return *static_cast<const Operator*>(op); }

Attributes read_attributes(const Api* api, Handle info) {
  Attributes attributes = {};
#define READ(type, name) \
  ReleaseStatus(api, KernelInfoGetAttribute_##type(api, info, #name, &attributes.name))
  READ(int64, bits), READ(int64, norm), READ(int64, gated);
  READ(int64, out_features), READ(int64, activation), READ(int64, mxfp4);
  READ(int64, experts_per_token), READ(int64, renormalize), READ(int64, sigmoid_scores);
  READ(int64, layer), READ(int64, heads), READ(int64, kv_heads), READ(int64, window);
  READ(int64, shares_kv), READ(int64, value_norm), READ(int64, scale_period);
  READ(int64, key_size), READ(int64, delta_rule), READ(int64, causal);
  READ(float, epsilon), READ(float, scale), READ(float, clamp), READ(float, soft_cap);
  return attributes;
}

Status read_tensor(const Api* api, Handle value, Tensor& tensor) {
  Handle info = nullptr;
  TRY(GetTensorMutableData(api, value, &tensor.data));
  TRY(GetTensorTypeAndShape(api, value, &info));
  size_t rank = 0;
  Status status = GetDimensionsCount(api, info, &rank);
  if (!status) status = GetDimensions(api, info, tensor.shape, lesser(rank, Tensor::kMaxRank));
  ReleaseTensorTypeAndShapeInfo(api, info);
  tensor.rank = rank;
  return status;
}

Status create_node(const CustomOp* op, const Api* api, Handle info, void** result) {
  const Isa* isa = chosen_isa();
  if (!isa) return CreateStatus(api, kInvalidArgument, "this CPU cannot run TOKENLOOM_ISA");
  Node node = {api, isa->*self(op).kernel, read_attributes(api, info), self(op).threads};
  TRY(KernelInfo_GetInputCount(api, info, &node.inputs));
  node.inputs = lesser(node.inputs, Call::kMaxInputs);
  for (size_t index = 0; index < node.inputs; ++index) {
    int is_constant = 0;
    Handle value = nullptr;
    TRY(KernelInfoGetConstantInput_tensor(api, info, index, &is_constant, &value));
    if (is_constant) TRY(read_tensor(api, value, node.constants[index]));
  }
  if (!(*result = malloc(sizeof node))) return CreateStatus(api, kInvalidArgument, kOutOfMemory);
  *static_cast<Node*>(*result) = node;
  return nullptr;
}

float* make_output(void* host, int64_t rows, int64_t columns) {
  Run& run = *static_cast<Run*>(host);
  int64_t shape[] = {rows, columns};
  void *value = nullptr, *data = nullptr;
  run.status = KernelContext_GetOutput(run.api, run.context, 0, shape, 2, &value);
  if (!run.status) run.status = GetTensorMutableData(run.api, value, &data);
  return static_cast<float*>(data);
}

// Each thread takes tasks in order from its own share, and then from the others'. So it reads
// weights in one stream, and a thread that is preempted holds up only one task.
void run_tasks(void* host, void (*task)(void*, size_t), size_t count, void* state) {
  Run& run = *static_cast<Run*>(host);
  if (run.status) return;
  run.status = KernelContext_ParallelFor(run.api, run.context, task, count, 0, state);
}

Status compute(void* state, Handle context) {
  const Node& node = *static_cast<Node*>(state);
  Run run = {node.api, context, nullptr};
  Call call = {node.attributes, {}, &run, make_output, run_tasks, node.threads};
  for (size_t index = 0; index < node.inputs; ++index) {
    if ((call.inputs[index] = node.constants[index]).present()) continue;
    Handle value = nullptr;
    TRY(KernelContext_GetInput(node.api, context, index, &value));
    if (value) TRY(read_tensor(node.api, value, call.inputs[index]));
  }
  Error error = node.kernel(call);
  return run.status || !error ? run.status : CreateStatus(node.api, kInvalidArgument, error);
}

constexpr CustomOp callbacks() {
  using Op = const CustomOp*;
  CustomOp op = {};
  op.version = kVersion;
  op.GetName = [](Op op) { return self(op).name; };
  op.GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
  op.GetInputType = [](Op op, size_t index) { return self(op).input_types[index]; };
  op.GetInputTypeCount = [](Op op) { return self(op).inputs; };
  op.GetInputCharacteristic = [](Op op, size_t i) { return int(i >= self(op).required_inputs); };
  op.GetInputMemoryType = [](Op, size_t) { return 0; };
  op.GetOutputType = [](Op, size_t) { return kFloat; };
  op.GetOutputTypeCount = [](Op) { return size_t(1); };
  op.GetOutputCharacteristic = [](Op, size_t) { return 0; };
  op.CreateKernelV2 = create_node;
  op.KernelComputeV2 = compute;
  op.KernelDestroy = [](void* node) { free(node); };
  return op;
}

// clang-format off
constexpr Operator kOperators[] = {
    {callbacks(), "Linear", &Isa::linear, 3, 10,
     {kFloat, kUint8, kFloat, kFloat, kFloat, kFloat, kInt32, kInt32, kFloat, kFloat}},
    {callbacks(), "PagedAttention", &Isa::attention, 5, 14,
     {kFloat, kUint8, kInt32, kInt32, kInt32, kFloat, kFloat, kFloat, kFloat, kFloat, kFloat,
      kInt32, kInt32, kInt32}},
    {callbacks(), "PackedAttention", &Isa::packed_attention, 2, 7,
     {kFloat, kInt32, kInt32, kFloat, kFloat, kFloat, kFloat}},
    {callbacks(), "ShortConvolution", &Isa::convolution, 6, 7,
     {kFloat, kUint8, kInt32, kInt32, kInt32, kFloat, kFloat}},
    {callbacks(), "LinearAttention", &Isa::linear_attention, 6, 8,
     {kFloat, kUint8, kInt32, kInt32, kInt32, kFloat, kFloat, kFloat}},
    {callbacks(), "Experts", &Isa::experts, 2, 12,
     {kFloat, kFloat, kFloat, kUint8, kFloat, kFloat, kFloat, kUint8, kFloat, kFloat, kFloat,
      kFloat}},
    {callbacks(), "AddNormed", &Isa::add_normed, 2, 4, {kFloat, kFloat, kFloat, kFloat}},
    {callbacks(), "Sample", &Isa::sample, 5, 5, {kFloat, kInt32, kFloat, kFloat, kUint8}},
};
// clang-format on

}  // namespace

// The domain and its operators must outlive every session that uses them, so they are never
// released. ONNX Runtime does not tell an operator its threads, so the session's options do.
EXPORT Status RegisterCustomOps(Handle options, const ApiBase* base) {
  const Api* api = base->GetApi(kVersion);
  Handle domain = nullptr;
  TRY(CreateCustomOpDomain(api, "tokenloom", &domain));
  char threads[16];
  size_t size = sizeof threads;
  TRY(GetSessionConfigEntry(api, options, "tokenloom.threads", threads, &size));
  for (const Operator& op : kOperators) {
    auto* own = static_cast<Operator*>(malloc(sizeof op));
    if (!own) return CreateStatus(api, kInvalidArgument, kOutOfMemory);
    *own = op, own->threads = greater(1, atoi(threads));
    TRY(CustomOpDomain_Add(api, domain, own));
  }
  return AddCustomOpDomain(api, options, domain);
}

EXPORT const char* tokenloom_supported_isa(int index) {
  return supported_isa(index) ? supported_isa(index)->name : nullptr;
}

EXPORT const char* tokenloom_chosen_isa() { return chosen_isa() ? chosen_isa()->name : nullptr; }
