#include "isa.h"

#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#else
#include <sys/sysctl.h>
#endif

namespace {

enum Feature { kAvx2 = 1, kAvxVnni = 2, kAvx512 = 4, kAvx512Vnni = 8, kDot = 16, kI8mm = 32 };

#define KERNELS(name)      \
  {#name,                  \
   name::linear,           \
   name::attention,        \
   name::packed_attention, \
   name::convolution,      \
   name::linear_attention, \
   name::experts,          \
   name::add_normed,       \
   name::sample}
constexpr struct {
  Isa isa;
  int needs;
} kChoices[] = {
#if defined(__x86_64__)
    {KERNELS(avx512_vnni), kAvx2 | kAvx512 | kAvx512Vnni},
    {KERNELS(avx512), kAvx2 | kAvx512},
    {KERNELS(avx2_vnni), kAvx2 | kAvxVnni},
    {KERNELS(avx2), kAvx2},
#elif defined(__aarch64__)
    {KERNELS(neon_i8mm), kDot | kI8mm},
    {KERNELS(neon), kDot},
#endif
    {KERNELS(portable), 0},
};

int cpu_features() {
#if defined(__x86_64__)
  auto has = [](unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; };
  unsigned a, b, c, d, saved;  // `saved` has the registers that the operating system preserves.
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(saved, 0x6) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return 0;
  int features = kAvx2 | (has(c, bit_AVX512VNNI) ? kAvx512Vnni : 0);
  if (has(saved, 0xe6) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    features |= kAvx512;
  }
  bool has_vnni = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVXVNNI);
  return features | (has_vnni ? kAvxVnni : 0);
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kHwcap2I8mm = 1 << 13;  // Older C libraries do not name it.
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? kDot : 0) |
         (getauxval(AT_HWCAP2) & kHwcap2I8mm ? kI8mm : 0);
#else
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  return kDot | (has_i8mm ? kI8mm : 0);  // Every Apple Arm CPU has the dot product.
#endif
}

}  // namespace

const Isa* supported_isa(int index) {
  static const int features = cpu_features();  // A virtual machine traps each question.
  for (const auto& choice : kChoices) {
    if ((features & choice.needs) == choice.needs && index-- == 0) return &choice.isa;
  }
  return nullptr;
}

const Isa* chosen_isa() {
  const char* wanted = getenv("TOKENLOOM_ISA");
  for (int index = 0;; ++index) {
    const Isa* isa = supported_isa(index);
    if (!isa || !wanted || !*wanted || strcasecmp(isa->name, wanted) == 0) return isa;
  }
}
