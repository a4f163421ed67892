"""Exit and signal handling for command-line programs that use the sandbox."""

import signal
import sys


def run_main(main):
    """Exit with the result of `main`. SIGINT and SIGTERM unwind the stack, which removes its clusters."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
