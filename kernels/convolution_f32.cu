// The convolution in f32, which only the source of an exact edit needs.

#include "convolution.cuh"

// With 128 outputs, the two parts would need more than 48 KiB of shared memory.
CONVOLVE(convolve_f32, 64, 2)
