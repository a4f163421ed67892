"""Prints measurements with their targets. A failed check sets the exit code; a missed target does not."""

import math

ROW_FORMAT = "  {:<66}{:>14}   {}"


class Report:
    def __init__(self):
        self.exit_code = 0

    def start_section(self, title):
        print(f"\n{title}")

    def print_measurement(self, title, value, unit="", *, limit=None):
        """Print `value`, and whether it is at most `limit` if that is given."""
        target = ""
        if limit is not None:
            target = format_target(f"at most {_format_value(limit, unit)}", value <= limit)
        print(ROW_FORMAT.format(title, _format_value(value, unit), target).rstrip())

    def record_check(self, title, passed, detail=""):
        """Print the result of a check. Unless `passed`, also print `detail` and set `exit_code` to 1."""
        print(ROW_FORMAT.format(title, "ok" if passed else "FAILED", "" if passed else detail).rstrip())
        if not passed:
            self.exit_code = 1

    def check_logs(self, muster):
        lines = [line for line in muster.read_logs().splitlines() if "Traceback (most recent" in line]
        self.record_check("no traceback in muster's log", not lines, "\n".join(lines[:3]))


def run_scenarios(scenarios, options):
    """Run the `scenarios` that `options.only` names, and return the exit code."""
    report = Report()
    for name in options.only:
        scenarios[name](report, options)
    return report.exit_code


def compute_percentile(samples, percent):
    """Return the nearest-rank percentile, which is always an element of `samples`."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


def format_target(description, is_met):
    return f"{description}: {'met' if is_met else 'MISSED'}"


def _format_value(value, unit):
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number} {unit}".rstrip()
