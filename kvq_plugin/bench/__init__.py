"""Times kvq beside the engines' own kernels. docs/benchmarks.md explains the method."""
