"""Repeats a command on a disk that has a little more room each time, and compares the result with one that had all."""

import argparse
import collections
import contextlib
import io
import os
import pathlib
import re
import shutil

from experiments.faults.comparing import require_same
from lmscale import cli

MOST_ROOM = 2**28  # so that no real disk is filled by mistake


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to lmscale.", allow_abbrev=False
    )
    parser.add_argument("disk", type=pathlib.Path, help="an empty file system of a few MiB")
    parser.add_argument("reference", type=pathlib.Path, help="a workdir on another disk")
    arguments, flags = parser.parse_known_args()
    disk, room = arguments.disk, shutil.disk_usage(arguments.disk).free
    if room > MOST_ROOM:
        parser.error(f"{disk} is no small file system.")
    cli.execute([*flags, f"--workdir={arguments.reference}"])
    (disk / "ballast").write_bytes(bytes(room))

    errors: collections.Counter[tuple[int, str]] = collections.Counter()
    given = 0
    while True:
        os.truncate(disk / "ballast", room - given)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as output:
            code = cli.execute([*flags, f"--workdir={disk / 'work'}"])
        if code == 0:
            break
        if code != 1:
            raise SystemExit(f"Exit code {code}: {output.getvalue()}")
        errors[code, re.sub(r"\.[0-9a-f]{32}\.partial|\d+", "*", output.getvalue().strip())] += 1
        given += max(4096, given // 6)
    for (code, message), count in errors.items():
        print(f"{count} × exit code {code}: {message}")
    require_same(disk / "work", arguments.reference)


if __name__ == "__main__":
    main()
