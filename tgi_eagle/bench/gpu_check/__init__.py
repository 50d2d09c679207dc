"""`make gpu-check`: the GPU's tests and timings, in one report."""
