// The convolutions in f16, for blocks of 16, 64 and 128 outputs.

#include "convolution.cuh"

CONVOLVE(convolve_16, 16, 1)
CONVOLVE(convolve_64, 64, 1)
CONVOLVE(convolve_128, 128, 1)
