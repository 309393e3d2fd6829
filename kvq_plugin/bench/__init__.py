"""Times kvq beside the engines' own kernels. docs/reference/figures.md has the method."""
