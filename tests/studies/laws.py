"""The scaling law that synthetic runs follow."""

POSITIONS, FLOPS = 2048, 10**7  # a step, and a position


def law(steps):
    return 2.5 + 12 * steps**-0.3
