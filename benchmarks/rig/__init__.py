"""What the benchmarks share: the kernels, the peers, and the way to time a pytest run."""
