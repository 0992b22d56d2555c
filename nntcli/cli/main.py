"""The entry point. It turns every way that a command can end into a message and an exit status."""

import errno
import gc
import os
import pwd
import sys
from pathlib import Path
from typing import NoReturn

import click

from nntcli.cli.commands import nntcli
from nntcli.cli.output import Output
from nntcli.cli.signals import Stopped, stop_on_signals
from nntcli.errors import NntcliError
from nntcli.system import check_cpu

BAD_PATH_ERRORS = (errno.EACCES, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


def main() -> NoReturn:
    # NumPy would start a pool of BLAS threads that nothing here uses.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Compiling makes many objects but few cycles. By default, collecting takes a third of its time.
    gc.set_threshold(1_000_000)
    stop_on_signals()
    _supply_home_and_streams()
    # These guesses serve errors in the command line itself. A command sets both after parsing.
    output = Output(as_json="--json" in sys.argv, is_quiet=bool({"-q", "--quiet"} & set(sys.argv)))
    try:
        check_cpu()  # before importing NumPy, whose error for an old CPU is less clear
        status = nntcli.main(prog_name="nntcli", standalone_mode=False, obj=output) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.ClickException as error:
        if isinstance(error, click.UsageError) and (context := error.ctx):
            output.notice(f"{context.get_usage()}\nTry '{context.command_path} --help' for help.\n")
        status = output.fail("error", error.format_message(), error.exit_code)
    except NntcliError as error:
        status = output.fail(error.status, str(error), error.exit_status)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        status = output.fail("error", message, 2 if error.errno in BAD_PATH_ERRORS else 1)
    except MemoryError:
        status = output.fail("error", "out of memory", 1)
    except Stopped as stop:
        status = output.fail("stopped", str(stop), stop.exit_status)
    except Exception as error:
        output.finish("error", error=f"internal error in nntcli: {error!r}")
        raise  # this is a bug, and a bug report needs the traceback
    sys.exit(status)


def _supply_home_and_streams() -> None:
    """Sets HOME, stdout and stderr where a container or a script has left them out."""
    if not os.environ.get("HOME", "").startswith("/"):
        try:
            os.environ["HOME"] = pwd.getpwuid(os.getuid()).pw_dir or "/"
        except KeyError:
            os.environ["HOME"] = "/"  # as Docker does; a cache there is read-only
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
