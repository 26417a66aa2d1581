"""The values that the compiler's stages hand on: nodes, sizes, grids of ranks and programs."""
