// The instruction sets. build.py compiles the kernels once for each, with its name as ISA.
#pragma once

#include "call.h"

#define DECLARE_KERNELS(name)          \
  namespace name {                     \
  Error linear(const Call&);           \
  Error attention(const Call&);        \
  Error packed_attention(const Call&); \
  Error convolution(const Call&);      \
  Error linear_attention(const Call&); \
  Error experts(const Call&);          \
  Error add_normed(const Call&);       \
  Error sample(const Call&);           \
  }

DECLARE_KERNELS(avx512_vnni)
DECLARE_KERNELS(avx512)
DECLARE_KERNELS(avx2_vnni)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(neon_i8mm)
DECLARE_KERNELS(neon)
DECLARE_KERNELS(portable)

struct Isa {
  const char* name;
  Kernel linear, attention, packed_attention, convolution, linear_attention, experts, add_normed,
      sample;
};

// Those that this CPU can run, fastest first. Null after the last.
const Isa* supported_isa(int index);

// The one that TOKENLOOM_ISA names, or else the fastest. Null if this CPU cannot run that one.
const Isa* chosen_isa();
