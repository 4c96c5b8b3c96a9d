"""Shows a run's progress: a live bar on a terminal, and one plain line a step anywhere else."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping

import absl.logging

type Show = Callable[[int, Mapping[str, float]], None]

_HEADLINES = {
    "reward/mean": "reward/mean {:.3f}",
    "rollout/failed_share": "failed {:.1%}",
    "loss": "loss {:.4g}",
    "policy/logprob_gap": "policy/logprob_gap {:.2g}",
    "time/step": "time/step {:.2f}s",
}
# A user's reward may be called accuracy or loss too.
_SCORE = re.compile(r"(eval/(?:(?!/reward/).)+)/(accuracy|loss|reward/mean)")


@contextlib.contextmanager
def show_progress(first_step: int, total_steps: int) -> Iterator[Show]:
    def print_line(step: int, values: Mapping[str, float]) -> None:
        print("  ".join([f"step {step}/{total_steps}", *_headlines(values), *_scores(values)]), flush=True)

    if not sys.stdout.isatty():
        yield print_line
        return

    from rich import console, live, progress, text

    terminal = console.Console(markup=False, highlight=False, emoji=False)
    if not terminal.is_interactive:  # TERM=dumb cannot redraw a line.
        yield print_line
        return
    bar = progress.Progress(
        progress.TextColumn("step"),
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=terminal,
        speed_estimate_period=3600,  # The default of 30 s can be shorter than one step.
    )
    task = bar.add_task("", total=total_steps, completed=first_step)
    stderr = sys.stderr
    display = live.Live(bar, console=terminal, refresh_per_second=2, redirect_stderr=stderr.isatty())

    def update(step: int, values: Mapping[str, float]) -> None:
        if scores := _scores(values):  # These stay on the screen, above the bar.
            terminal.print("  ".join([f"step {step}/{total_steps}", *scores]))
        bar.update(task, completed=step)
        display.update(console.Group(bar, text.Text("  ".join(_headlines(values)))), refresh=True)

    with display, _logs_following(stderr):
        yield update


@contextlib.contextmanager
def _logs_following(stderr: object) -> Iterator[None]:
    """Rich replaces sys.stderr to print above the bar, but log handlers hold on to the stream they were made with."""
    with contextlib.ExitStack() as restore:
        for handler in (*logging.getLogger().handlers, absl.logging.get_absl_handler().python_handler):
            if isinstance(handler, logging.StreamHandler) and handler.stream is stderr is not sys.stderr:
                restore.callback(handler.setStream, handler.setStream(sys.stderr))
        yield


def _headlines(values: Mapping[str, float]) -> list[str]:
    return [form.format(values[name]) for name, form in _HEADLINES.items() if name in values]


def _scores(values: Mapping[str, float]) -> list[str]:
    """Each set's loss or accuracy, or failing those its mean reward; then the share of its episodes that failed."""
    shown = []
    for score in filter(None, map(_SCORE.fullmatch, values)):
        name, prefix, kind = score.group(0, 1, 2)
        if kind != "reward/mean":
            shown.append(f"{name} {values[name]:{'.4g' if kind == 'loss' else '.3f'}}")
        elif f"{prefix}/accuracy" not in values:
            shown.append(f"{name} {values[name]:.3f} ± {values[f'{name}_stderr']:.3f}")
        else:
            continue
        if f"{prefix}/failed_share" in values:
            shown.append(f"failed {values[f'{prefix}/failed_share']:.1%}")
    return shown
