"""The entry point: exit statuses, errors and signals."""

import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence

from sim.cli.parser import build_parser
from sim.report.outline import printable
from sim.support.files import remove_leftovers
from ssdcache.errors import Error, InputError

_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# Held from a signal on, so that the errors which cleaning up causes neither print nor exit first.
_ending = threading.Lock()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show
    # An exception raised by a handler can be lost inside the compiler, or wait on a long call into
    # C. A thread that takes the signals itself ends the command at once, wherever it is.
    wanted = {
        number
        for number in _STOPPING
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    threading.Thread(target=_stop_on_signal, args=(wanted,), daemon=True).start()
    # Importing and compiling make millions of objects that last, which the collector would visit
    # over and over, and once more at exit.
    gc.set_threshold(100_000)
    status = run(sys.argv[1:])
    gc.freeze()
    with _ending:
        sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """0 done; 1 the run failed or a target cannot be met; 2 bad usage or input."""
    try:
        parser = build_parser()
        flags = vars(parser.parse_args(arguments))
        if flags["command"] is None:
            parser.print_help(sys.stderr)
            return 2
        from sim.cli.commands import execute

        return execute(flags, arguments)
    except BrokenPipeError:
        # The reader has gone. Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError, MemoryError) as error:
        cause = "out of memory" if isinstance(error, MemoryError) else printable(str(error))
        with _ending:
            print(f"ssdcache: {cause}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def _stop_on_signal(signals: set[signal.Signals]) -> None:
    number = signal.sigwait(signals)
    _ending.acquire()
    try:
        remove_leftovers()
        show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""
        os.write(2, f"{show_cursor}ssdcache: stopped\n".encode())
    finally:
        os._exit(128 + number)
