"""Emulated NCCL on fake GPUs: calls are queued, the host runs on, and dumps are written."""
