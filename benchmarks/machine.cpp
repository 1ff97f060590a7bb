// Prints this machine's peak rate of the kernels' int8 multiply-adds: the best of several runs on
// argv[1] threads.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "vector.h"

namespace {

constexpr size_t kBytes = 16 << 10, kSteps = 4 << 20;
constexpr int kSums = kTileRows * kTileVectors;

void* multiply(void* memory) {
  Bits sums[kSums] = {};
  auto* bytes = static_cast<char*>(memory);
  for (size_t step = 0; step < kSteps; ++step) {
    const char* from = bytes + step % 64 * 128;  // It stays in the L1 cache.
    UNROLL for (int i = 0; i < kSums; ++i) {
      Bits weights = load<Bits>(from + i % kTileVectors * 64);
      sums[i] = dot_bytes(sums[i], weights, splat_bits(from + i / kTileVectors * 4));
    }
  }
  UNROLL for (int i = 0; i < kSums; ++i) store(bytes + i * 64, sums[i]);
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
    best = __builtin_fmax(best, 64.0 * kSums * kSteps * count / (now() - start));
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
