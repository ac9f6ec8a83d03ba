"""The `perflab` command."""

import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from perflab.cli.arguments import parser
from perflab.cli.bounds import with_options_as_values
from perflab.core.errors import InputError, WrongAnswerError

# EX_SOFTWARE, of sysexits.h.
BUG = 70


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 for success, 1 for a failed check or notebook, 2 for bad usage or input, 70 for a bug."""
    options = parser().parse_args(with_options_as_values([*(sys.argv[1:] if arguments is None else arguments)]))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a layer's name may not fit the locale
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            status = options.command(options)
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            # The reader, such as `head`, has all that it wants. Python would flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except (InputError, MemoryError, OSError, WrongAnswerError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1 if isinstance(error, WrongAnswerError) else 2
        except Exception:
            # Python's own status for a crash is 1, which a CI gate would read as a regression.
            traceback.print_exc()
            print("internal error: this is a bug in perflab. Please report it, with the lines above.", file=sys.stderr)
            return BUG
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130
