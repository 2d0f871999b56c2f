"""Fail unless the installed versions are these, as in `python -m tests.pins torch=2.1.2 accelerate=absent`."""

import sys
from importlib.metadata import distributions

if __name__ == "__main__":
    installed = {own.name: own.version for own in distributions()}
    for name, wanted in (pin.split("=") for pin in sys.argv[1:]):
        found = installed.get(name, "absent")
        assert found.startswith(wanted), f"{name} is {found}, not {wanted}"
