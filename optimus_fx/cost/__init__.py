"""How long kernels and messages take: formulas, corrected by measurement."""
