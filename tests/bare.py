"""An interpreter like that of many GPU images: this one's packages, less safeops and four of its dependencies."""

import re
import site
import sysconfig
import venv
from pathlib import Path

MISSING = ("jiwer", "rapidfuzz", "nltk", "polars")


def bare_python(folder):
    """A virtual environment of links to every other package, so that not even their metadata can be found."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for source in filter(Path.is_dir, map(Path, site.getsitepackages())):
        for entry in source.iterdir():
            link = packages / entry.name
            if not (re.search("|".join((*MISSING, "safeops")), entry.name.lower()) or link.is_symlink()):
                link.symlink_to(entry)
    return folder / "bin" / "python"
