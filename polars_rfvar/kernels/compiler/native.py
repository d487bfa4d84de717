"""Vectors as wide as this machine's registers. No result may depend on that width."""

from polars_rfvar.kernels.compiler.internals import processor_features
from polars_rfvar.kernels.compiler.lanes import vectors_of

_FEATURES = processor_features()
HAS_AVX512 = "+avx512f" in _FEATURES
LANES = 16 if HAS_AVX512 else 8 if "+avx2" in _FEATURES else 4
load, store, splat, lane_numbers, gather = vectors_of(LANES)
