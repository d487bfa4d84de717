"""The compiled core: arrays in, arrays out. The only package that uses Numba."""
