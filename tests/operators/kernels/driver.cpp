// Runs one kernel call from standard input, where ONNX Runtime is not at hand: under QEMU, and
// under the sanitizers. Each tensor is an allocation of its exact size. conftest.py is the other
// end.

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "isa.h"

namespace {

constexpr size_t kStackBytes = 8 << 20;  // Code that is not optimized takes much of it.

void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) abort();
}

float* make_output(void* host, int64_t rows, int64_t columns) {
  Tensor& output = *static_cast<Tensor*>(host);
  output = {malloc(rows * columns * sizeof(float)), 2, {rows, columns}};
  return static_cast<float*>(output.data);
}

int64_t threads, most_tasks;

// Neighbouring tasks go to different threads, so that ThreadSanitizer sees any that overlap. Each
// thread goes backwards, since no task may rely on the order.
void run_tasks(void*, void (*task)(void*, size_t), size_t count, void* state) {
  struct Worker {
    pthread_t thread;
    void (*task)(void*, size_t);
    void* state;
    int64_t last;
  };
  auto work = [](void* own) -> void* {
    const Worker& worker = *static_cast<Worker*>(own);
    for (int64_t at = worker.last; at >= 0; at -= threads) worker.task(worker.state, at);
    return nullptr;
  };
  most_tasks = greater(most_tasks, count);
  pthread_attr_t options;
  pthread_attr_init(&options);
  pthread_attr_setstacksize(&options, kStackBytes);
  const int64_t started = lesser(threads, count);
  Scratch<Worker> workers(started);
  for (int64_t n = 0; n < started; ++n) {
    workers[n] = {{}, task, state, int64_t(count) - 1 - n};
    if (pthread_create(&workers[n].thread, &options, work, &workers[n])) abort();
  }
  for (int64_t n = 0; n < started; ++n) pthread_join(workers[n].thread, nullptr);
}

Kernel kernel_named(const char* name) {
  const Isa& isa = *chosen_isa();
  if (strcmp(name, "Linear") == 0) return isa.linear;
  if (strcmp(name, "ShortConvolution") == 0) return isa.convolution;
  if (strcmp(name, "LinearAttention") == 0) return isa.linear_attention;
  if (strcmp(name, "PackedAttention") == 0) return isa.packed_attention;
  if (strcmp(name, "Experts") == 0) return isa.experts;
  if (strcmp(name, "Sample") == 0) return isa.sample;
  return strcmp(name, "AddNormed") == 0 ? isa.add_normed : isa.attention;
}

}  // namespace

int main(int, char** argv) {
  Tensor output;
  threads = atoi(argv[2]);
  Call call = {{}, {}, &output, make_output, run_tasks, threads};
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
    fwrite(&most_tasks, sizeof most_tasks, 1, stdout);
    fwrite(output.shape, sizeof(int64_t), 2, stdout);
    fwrite(call.inputs[1].data, 1, bytes[1], stdout);
    fwrite(output.data, sizeof(float), output.shape[0] * output.shape[1], stdout);
  }
  for (Tensor& input : call.inputs) free(input.data);
  free(output.data);
  return error ? 2 : 0;
}
