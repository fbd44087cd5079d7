"""Numbers as people read them."""


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("ss") else f"{noun}s"
    if noun.endswith("ry"):
        plural = f"{noun[:-1]}ies"
    return f"{number:,} {noun if number == 1 else plural}"


def percent(share_pct: float) -> str:
    """Only an exact 100 is shown as 100%, and only an exact 0 as 0%, so rounding hides no gap."""
    if share_pct in (0, 100):
        return f"{share_pct:.0f}%"
    if share_pct < 0:
        return f"-{percent(-share_pct)}"
    if share_pct > 100:
        return f"{max(share_pct, 101):,.0f}%"
    return f"{min(share_pct, 99.9):.3g}%" if share_pct >= 1 else f"{max(share_pct, 0.01):.2f}%"
