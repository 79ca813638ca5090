"""Sizes in bytes, as people read them. The job's own Python needs that too."""

_UNITS = ("kB", "MB", "GB", "TB", "PB", "EB")


def format_size(size: int) -> str:
    power = min((len(str(abs(int(size)))) - 1) // 3, len(_UNITS))
    return f"{size / 1000**power:,.2f} {_UNITS[power - 1]}" if power else f"{size} B"
