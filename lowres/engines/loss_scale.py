"""The dynamic loss scale that every engine applies to fp16."""

# Below the usual 2**16, which overflows at first and so costs the first steps their examples.
INITIAL_SCALE_POWER = 12
# The scale halves at an overflow, and doubles after this many steps without one.
SCALE_GROWTH_STEPS = 200
