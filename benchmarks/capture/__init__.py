"""The host pass, and the operators that capture adds."""
