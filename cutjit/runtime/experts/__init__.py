"""An expert layer's call: its checks, its plan on a GPU, and its arithmetic on the CPU."""
