"""Run stages in order: check the machine, write the configs, start the workers."""
