// Prints this machine's peak rate of the kernels' int8 multiply-adds: the best of several runs on
// argv[1] threads.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "byte_products.h"

namespace {

constexpr size_t kBytes = 32 << 10, kWidth = 256, kSteps = 64 << 10;
constexpr int kSums = kTileRows * kTileVectors;

// The operands stay in the L1 cache.
void* multiply(void* memory) {
  auto* bytes = static_cast<int8_t*>(memory);
  InputRows rows = {bytes, reinterpret_cast<uint32_t*>(bytes + kWidth), kWidth + 64};
  auto levels = [=](int64_t k, int v) { return load<Bits>(bytes + 4096 + k * 32 + v * 64); };
  for (size_t step = 0; step < kSteps; ++step) {
    Bits sums[kTileRows][kTileVectors];
    multiply_levels(sums, rows, kWidth, levels, [](int64_t) {});
    asm volatile("" : : "r"(sums) : "memory");  // The compiler must not skip a step.
  }
  return nullptr;
}

double best_rate(char* memory, int count) {
  auto now = [] {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
  };
  auto* threads = static_cast<pthread_t*>(calloc(count, sizeof(pthread_t)));
  double best = 0;
  for (int run = 0; run < 5; ++run) {
    double start = now();
    for (int t = 0; t < count; ++t) {
      pthread_create(&threads[t], nullptr, multiply, memory + t * kBytes);
    }
    for (int t = 0; t < count; ++t) pthread_join(threads[t], nullptr);
    best = __builtin_fmax(best, 1.0 * kWidth * kLanes * kSums * kSteps * count / (now() - start));
  }
  free(threads);
  return best;
}

}  // namespace

int main(int, char** argv) {
  int threads = atoi(argv[1]);
  auto* memory = static_cast<char*>(aligned_alloc(4096, threads * kBytes));
  memset(memory, 1, threads * kBytes);
  printf("%g\n", best_rate(memory, threads));
}
