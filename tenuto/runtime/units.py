"""Parse and format durations and amounts of memory.

humanfriendly is not used. It refuses 1h30m and 3,5 GB, and takes a time without a unit for seconds.
"""

import math
import re

from tenuto.runtime.messages import TenutoError

MIB, GIB = 2**20, 2**30
NUMBER = r"\s*(\d+(?:\.\d*)?|\.\d+)\s*"


def seconds(time: str | float | None) -> float:
    """Parse a number of seconds, or text such as 90s, 10m, 1h30m or 2 days. None means no limit."""
    if time is None:
        return math.inf
    if isinstance(time, str):
        part = NUMBER + r"(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)"
        text = time.lower().strip()
        parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
        total = sum(float(number) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[unit[0]] for number, unit in parts)
    else:
        total = time
    if not total > 0:
        raise TenutoError(f"--time {time} is not a duration. Give it a unit, as in 90s, 10m, 8h or 1h30m.")
    return total


def timestamp(text: str) -> float:
    """Parse a position in a recording, such as 62.5, 62,5, 1:02.5, 00:01:02,500 or 62500ms, into seconds."""
    found = re.fullmatch(r"(?:(?:(\d+):)?(\d+):)?(\d*[.,]?\d+(?:[eE][-+]?0?\d\d?)?)\.? ?(m?s)?", text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a time; write seconds, as in 62.5, or 1:02.5")
    hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in found.groups()[:3])
    return 3600 * hours + 60 * minutes + seconds / (1000 if found[4] == "ms" else 1)


def size(memory: str | float | None) -> float | None:
    """Parse a number of bytes, or text such as 16GB or 3,5 GiB. GB means GiB, as it does in GPU specifications."""
    total = memory
    if isinstance(memory, str):
        text = re.sub(r"(?<=\d),(?=\d{3}\s*m)", "", memory.lower()).replace(",", ".")
        found = re.fullmatch(NUMBER + r"([mgt])(?:i?b)?\s*", text)
        total = float(found[1]) * MIB * 1024 ** "mgt".index(found[2]) if found else 0
    assert not isinstance(total, str)
    if total is not None and not 0 < total < math.inf:
        raise TenutoError(f"--memory {memory} is not an amount of memory. Give it a unit, as in 16GB or 3500MB.")
    return total


def gib(count: float) -> str:
    return f"{count / GIB:,.2f} GiB"
