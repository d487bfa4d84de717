"""Timing and printing for the benchmarks."""

import argparse
import time
import warnings

import numpy as np

THREADS = 2
warnings.simplefilter("ignore")


def timed(action, budget=3.0, most=5):
    """Return the best time of up to `most` calls within the budget, and the last result."""
    times, result = [], None
    while len(times) < most and sum(times) < budget:
        result = None  # free the last one first
        start = time.perf_counter()
        result = action()
        times.append(time.perf_counter() - start)
    return min(times), result


def rmse(estimate, y):
    return float(np.sqrt(np.mean((np.ravel(estimate) - np.asarray(y)) ** 2)))


def duration(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def header(*names):
    print("\n| " + " | ".join(names) + " |\n|" + "---|" * len(names))


def row(*cells):
    texts = [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def run(description, sections, **options):
    """Run the sections named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    known = {section.__name__: section for section in sections}
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(known)}")
    for name, (kind, default, text) in options.items():
        parser.add_argument(f"--{name}", type=kind, default=default, help=text)
    args = parser.parse_args()
    for name in args.sections or known:
        print(f"\n### {name}")
        known[name](args)
