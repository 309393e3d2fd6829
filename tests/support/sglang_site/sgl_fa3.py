"""Stands for the wheel of FlashAttention-3. sitecustomize.py has its kernels."""

get_scheduler_metadata = None
