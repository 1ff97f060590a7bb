// Runs one kernel call from standard input, where ONNX Runtime is not at hand: under QEMU, and
// under the sanitizers. Each tensor is an allocation of its exact size. conftest.py is the other
// end.

#include <stdio.h>
#include <string.h>

#include "isa.h"

namespace {

void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) abort();
}

float* make_output(void* host, int64_t rows, int64_t columns) {
  Tensor& output = *static_cast<Tensor*>(host);
  output = {malloc(rows * columns * sizeof(float)), 2, {rows, columns}};
  return static_cast<float*>(output.data);
}

// Backwards, since no task may rely on the order.
void run_tasks(void*, void (*task)(void*, size_t), size_t count, void* state) {
  while (count--) task(state, count);
}

Kernel kernel_named(const char* name) {
  const Isa& isa = *chosen_isa();
  if (strcmp(name, "Linear") == 0) return isa.linear;
  if (strcmp(name, "ShortConvolution") == 0) return isa.convolution;
  if (strcmp(name, "LinearAttention") == 0) return isa.linear_attention;
  if (strcmp(name, "Experts") == 0) return isa.experts;
  return strcmp(name, "AddNormed") == 0 ? isa.add_normed : isa.attention;
}

}  // namespace

int main(int, char** argv) {
  Tensor output;
  Call call = {{}, {}, &output, make_output, run_tasks};
  int64_t bytes[Call::kMaxInputs];
  receive(&call.attributes, sizeof call.attributes);
  for (int n = 0; n < Call::kMaxInputs; ++n) {
    Tensor& input = call.inputs[n];
    receive(&input.rank, sizeof input.rank);
    receive(input.shape, sizeof input.shape);
    receive(&bytes[n], sizeof bytes[n]);
    if (input.present()) receive(input.data = malloc(bytes[n]), bytes[n]);
  }
  Error error = kernel_named(argv[1])(call);
  if (error) {
    fputs(error, stdout);
  } else {
    fwrite(output.shape, sizeof(int64_t), 2, stdout);
    fwrite(call.inputs[1].data, 1, bytes[1], stdout);
    fwrite(output.data, sizeof(float), output.shape[0] * output.shape[1], stdout);
  }
  for (Tensor& input : call.inputs) free(input.data);
  free(output.data);
  return error ? 2 : 0;
}
