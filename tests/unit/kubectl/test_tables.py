"""The queue and explanations as text."""

import click

from tests.unit.kubectl.builders import NOW, build_gang
from webhook.api.times import format_timestamp
from webhook.kubectl.explain import explain_gang
from webhook.kubectl.queue import build_queue_rows
from webhook.kubectl.tables import draw_queue_screen, format_explanation, format_queue_table


def test_control_characters_in_a_message_are_replaced():
    rows = build_queue_rows([build_gang("a", message="bad\x1b[2J\nrow [red]")], NOW)
    _, line = format_queue_table(rows, NOW, show_namespace=False, color=False)
    assert line.endswith("bad [2J row [red]")


def test_color_does_not_change_alignment():
    gangs = [
        build_gang("a", position=1, estimated_start=format_timestamp(NOW + 5400)),
        build_gang("b", "Running"),
    ]
    rows = build_queue_rows(gangs, NOW)
    plain, colored = (
        format_queue_table(rows, NOW, show_namespace=True, color=color) for color in (False, True)
    )
    assert colored != plain
    assert list(map(click.unstyle, colored)) == list(map(click.unstyle, plain))
    assert plain[2].endswith("in 1h30m")


def test_screen_is_clipped_to_the_terminal_size(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("LINES", "6")
    rows = build_queue_rows([build_gang(f"j{index}") for index in range(9)], NOW)
    draw_queue_screen(rows, NOW, show_namespace=False, color=True)
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), max(map(len, lines)), lines[-1]) == (5, 39, "... and 6 more")


def test_explanation_shows_the_reason_and_the_message():
    gang = build_gang("a", position=1, reason="TooLarge", message="Any text")
    lines = list(format_explanation(explain_gang(gang, [gang], NOW), NOW, color=False))
    assert lines[1:3] == ["  Reason:    TooLarge", "  Message:   Any text"]
