"""ncnn, on the CPU."""
