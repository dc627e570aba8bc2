"""Read adapters in the format of peft."""
