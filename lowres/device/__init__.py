"""The CPU or GPU that a process computes on: CUDA calls, memory meters, precision and seeding."""

# What torch calls a GPU. Only cuda.py reads it. The tests' simulated GPU changes it while torch is being imported.
DEVICE_TYPE = "cuda"
