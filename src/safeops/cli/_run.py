"""`safeops run`. It becomes Python itself, so the program starts and ends exactly as it would without safeops."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import click


@click.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@click.option("--guard", is_flag=True, help="Name the cause of a device-side assert. The default, given no flag.")
@click.option("--eager", is_flag=True, help="Guard compiled code too, by running it without its generated kernels.")
@click.option("--patch", is_flag=True, help="Apply patch_flash_attn to each model that the program builds.")
@click.option("--fused-loss", is_flag=True, help="Patch, with a loss that never holds all the logits.")
@click.option("--fit", is_flag=True, help="Patch, and fit each training batch into the GPU's free memory.")
@click.argument(
    "program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="(SCRIPT | COMMAND | -m MODULE) [ARGS]..."
)
def run(guard: bool, eager: bool, patch: bool, fused_loss: bool, fit: bool, program: tuple[str, ...]) -> None:
    """Run an unchanged Python program under the guard, the patch or both, with out-of-memory errors explained."""
    if program[0].startswith("-") and not program[0].startswith("-m"):
        raise click.NoSuchOption(program[0], possibilities=["--guard", "--eager", "--patch", "--fused-loss", "--fit"])
    if program == ("-m",):
        raise click.UsageError("-m needs the name of a module.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise click.UsageError("Under -E, -I or -S, Python would not load safeops. Start it without them.")
    patch = patch or fused_loss or fit
    chosen = {
        "guard": guard or eager or not patch,
        "eager": eager,
        "patch": patch,
        "fused-loss": fused_loss,
        "fit": fit,
    }
    os.environ["SAFEOPS_RUN"] = ",".join(name for name, is_on in chosen.items() if is_on)
    path = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    os.environ["SAFEOPS_RUN_PID"] = str(os.getpid())
    script = _console_script(program[0])
    command = [script, *program[1:]] if script else [sys.executable, *_python_options(), *program]
    if sys.platform == "win32":  # There, exec would return to the shell at once.
        raise SystemExit(subprocess.call(command))
    os.execv(command[0], command)


def _console_script(name: str) -> str | None:
    """An installed command, such as trl or torchrun, unless Python itself could run something of that name."""
    if name.startswith("-") or os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    return shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def _python_options() -> list[str]:
    """Those that this interpreter was given, such as torchrun's -u, without the -m or -c that started safeops."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and re.fullmatch(r"-[bBdiOPqRsuvx]*[mc]", options[-1]):
        options[-1] = options[-1][:-1]
    return [option for option in options if option != "-"]
