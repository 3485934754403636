"""Numbers as readers expect them. Files keep every digit; only plots and the page round."""

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def count(value: float) -> str:
    """125M, 1.32B: for parameters and tokens."""
    value = float(f"{value:.3g}")
    if value >= 1e15:
        return scientific(value)
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def scientific(value: float) -> str:
    """3.1×10²³: for FLOPs."""
    mantissa, _, exponent = f"{value:.2e}".partition("e")
    if not exponent:  # inf or nan
        return mantissa
    power = "10" + str(int(exponent)).translate(SUPERSCRIPTS)
    return power if mantissa == "1.00" else f"{float(mantissa):g}×{power}"


def number(value: float) -> str:
    """Four significant digits, with a power of ten only where that is shorter."""
    if value and not 1e-4 <= abs(value) < 1e5:
        return scientific(value)
    return f"{float(f'{value:.4g}'):g}".replace("-", "−")


def shots(demonstrations: int | None) -> str:
    return "score" if demonstrations is None else f"{demonstrations}-shot"


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def signed_percent(share: float) -> str:
    return f"{100 * share:+.2f}%".replace("-", "−")
