"""From fp32 to fp16, for GPUs."""
