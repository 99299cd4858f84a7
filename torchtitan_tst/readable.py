"""Counts, sizes, durations and text as people read and write them. This file imports no torch."""

import re
from decimal import Decimal
from unicodedata import category

COUNTS = {"T": 10**12, "B": 10**9, "M": 10**6, "k": 10**3, "": 1}
BYTES = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}


def parse_count(text: str) -> int:
    """The number in 450000000000, 4.5e11 or 450B. Raises `ValueError` for anything else."""
    if not (match := re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:E\+?\d\d?)?) ?([KMBT]?)", text.strip().upper())):
        raise ValueError("write a number such as 450000000000, 4.5e11 or 450B")
    return int(Decimal(match[1]) * COUNTS[match[2].replace("K", "k")])


def show_count(number: float, digits: int = 3) -> str:
    """Such as 763k or 1.41B."""
    rounded = float(f"{number:.{digits}g}")
    suffix = next((suffix for suffix, size in COUNTS.items() if rounded >= size), "")
    return f"{rounded / COUNTS[suffix]:g}{suffix}"


def show_bytes(number: float) -> str:
    """Such as 4.5 MiB or 58.7 GiB."""
    unit = next((unit for unit, size in BYTES.items() if number >= size), "B")
    return f"{number / BYTES[unit]:,.{int(unit != 'B')}f} {unit}"


def show_duration(seconds: float) -> str:
    """In its two largest units, such as 2d 4h or 3m 20s."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s")]
    first = next((place for place, (count, _) in enumerate(parts) if count), 3)
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2])


def printable(text: str, also: str = "") -> str:
    """With each control character replaced, but for those in `also`, so that no text can steer a terminal."""
    return "".join(
        letter if letter in also or category(letter) not in ("Cc", "Cs", "Zl", "Zp") else "\ufffd"
        for letter in text
    )
