"""A progress bar that appears after a delay, and a forecast for long runs."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

type ProgressCallback = Callable[[float], None]  # called with each completed fraction of the stage

BAR_DELAY_SECONDS = 1.0
MIN_ANNOUNCED_SECONDS = 60
_MIN_FORECAST_SECONDS = 3  # of work before its rate is extrapolated
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def ignore_progress(fraction: float) -> None:
    """The callback when no bar is shown."""


def scale_progress(progress_callback: ProgressCallback, fraction: float) -> ProgressCallback:
    """Return the callback for a step that is `fraction` of the stage."""
    return (
        progress_callback
        if progress_callback is ignore_progress
        else lambda done: progress_callback(done * fraction)
    )


class Progress:
    """`progress=`: True, False, or None for a bar on a terminal or in a notebook."""

    def __init__(self, is_requested: bool | None) -> None:
        if is_requested not in (None, True, False):
            raise ValueError(f"progress={is_requested!r} must be True, False or None.")
        self._is_requested = is_requested
        self._is_stage_active = False
        self._has_forecast = False
        self._start_time = time.monotonic()

    def _is_visible(self) -> bool:
        if self._is_requested is not None:
            return self._is_requested
        return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())

    def add_forecast(
        self, progress_callback: ProgressCallback, work: str, advice: str
    ) -> ProgressCallback:
        """Return a callback that also announces the duration extrapolated from the progress."""
        if not self._is_visible():
            return progress_callback
        start_time, done = time.monotonic(), 0.0

        def report_with_forecast(fraction: float) -> None:
            nonlocal done
            done += fraction
            elapsed = time.monotonic() - start_time
            if elapsed > _MIN_FORECAST_SECONDS and 0 < done < 1:
                self.announce_duration(elapsed / done, work, advice)
            progress_callback(fraction)

        return report_with_forecast

    def announce_duration(self, seconds: float, work: str, advice: str) -> None:
        """Print the expected duration of a long run, once per call, if progress is visible."""
        if seconds > MIN_ANNOUNCED_SECONDS and not self._has_forecast and self._is_visible():
            from tqdm import tqdm

            self._has_forecast = True
            minutes, hours = math.ceil(seconds / 60), round(seconds / 3600)
            duration = f"{minutes} minutes" if minutes < 100 else f"{hours} hours"
            tqdm.write(f"{work} will take about {duration}. {advice}", file=sys.stderr)

    @contextmanager
    def track_stage(self, name: str) -> Iterator[ProgressCallback]:
        """Show one bar, unless an outer stage already does."""
        if self._is_stage_active or self._is_requested is False:
            yield ignore_progress
            return
        bar: Any = None
        done = 0.0

        def progress_callback(fraction: float) -> None:
            nonlocal bar, done
            fraction = min(fraction, 1 - done)
            done += fraction
            if bar is not None:
                bar.update(fraction)
            elif (
                time.monotonic() - self._start_time > BAR_DELAY_SECONDS
                and done < 1
                and self._is_visible()
            ):
                from tqdm import tqdm

                bar = tqdm(
                    desc=name, total=1.0001, initial=done, leave=False, bar_format=_BAR_FORMAT
                )

        self._is_stage_active = True
        try:
            yield progress_callback
        finally:
            self._is_stage_active = False
            if bar is not None:
                bar.close()
