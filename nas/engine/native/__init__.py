"""The fused engine on the CPU: C++ kernels, and the tables that drive them."""
