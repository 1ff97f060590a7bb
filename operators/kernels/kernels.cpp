// All kernels of one instruction set. As one unit, they compile the tiles that they share once.

#include "add_normed.cpp"
#include "attention.cpp"
#include "convolution.cpp"
#include "experts.cpp"
#include "linear.cpp"
#include "linear_attention.cpp"
#include "packed_attention.cpp"
#include "sample.cpp"
