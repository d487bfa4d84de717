"""Forests as kernels: shared leaves, forest weights, quantiles and KeRF."""
