"""`tilegen cache`: shows, lists, trims or clears the disk cache."""

from __future__ import annotations

import argparse
import time

_MIB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "list", "trim", "clear"),
        default="show",
        help="show its size (the default), list its kernels, trim it to its cap, or clear it",
    )


def run(args: argparse.Namespace) -> int:
    # Imported here, so that `tilegen --help` does not wait for NumPy.
    from tilegen.compiler import cache

    folder, cap = cache.location(), cache.capacity_bytes()
    if args.action in ("trim", "clear"):
        removed = cache.trim(folder, cap if args.action == "trim" else 0)
        print(f"Removed {_count(len(removed), sum(entry.size for entry in removed))}.")
    entries = cache.entries(folder)
    if args.action == "list":
        for entry in reversed(entries):
            program = cache.read(entry.path)
            what = f"{program.target:8} {program.name}" if program else "(cannot be read)"
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
            print(f"{used} {entry.size // 1024:7} KiB  {what}")
    held = _count(len(entries), sum(entry.size for entry in entries))
    note = "" if cache.directory() else " TILEGEN_DISABLE_CACHE turns it off."
    print(f"{folder} holds {held}; the cap is {cap / _MIB:g} MiB.{note}")
    return 0


def _count(kernels: int, size: int) -> str:
    return f"{kernels} kernel{'s' * (kernels != 1)} ({size / _MIB:.1f} MiB)"
