"""From a config to CUDA C++. Nothing here needs torch, a compiler or a GPU."""
