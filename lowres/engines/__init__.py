"""How a step is spread over processes."""

# What torch calls a GPU. Only cuda.py reads it. The tests' simulated GPU changes it while torch is being imported.
DEVICE_TYPE = "cuda"
