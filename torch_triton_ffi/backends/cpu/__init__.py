"""The CPU back end: Triton's IR → C++ → a kernel variant. The CUDA path never imports it."""
