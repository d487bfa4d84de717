"""How kernels are compiled, and the pointer and vector types that they are written in."""
