"""The values along an axis of time: dates in any calendar, the step between them, and those that follow."""

import bisect
import re
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import cftime
import numpy as np

from ...errors import UserError
from .arrays import AxisValues

Label = str | int | float | None  # a date, whole or in part, or a value of an axis without dates. None is an open end.

SAME_CALENDAR = {
    **dict.fromkeys(["gregorian", "proleptic_gregorian"], "standard"),
    "365_day": "noleap",
    "366_day": "all_leap",
}
DAY = 86400
MONTH, YEAR = (28 * DAY, 31 * DAY), (360 * DAY, 366 * DAY)  # the shortest and the longest, in seconds
DIGITS = r"(1[6-9]\d\d|2[0-3]\d\d)(0[1-9]|1[0-2])(?:([0-3]\d)(?:([0-2]\d)(?:([0-5]\d)([0-5]\d)?)?)?)?"
DASHED = r"(\d{4})(?:-(\d\d?)(?:-(\d\d?)(?:[T_ ](\d\d?)(?::(\d\d)(?::(\d\d)(?:\.0*)?)?)?Z?)?)?)?"
FIRST, LAST = (1, 1, 1, 0, 0, 0), (9999, 12, 31, 23, 59, 59)  # of each part of a date


def calendar(time: AxisValues) -> str:
    name = _stated_calendar(time)
    return SAME_CALENDAR.get(name, name)


def tick(time: AxisValues | None) -> float | None:
    """Return the seconds in a unit of these dates, or None if they are none, such as "months since" mostly."""
    if time and time.is_dated and time.is_numeric:
        with suppress(ValueError, OverflowError, TypeError):
            first, second = cftime.num2date([0, 1], time.units, _stated_calendar(time))
            return (second - first).total_seconds()
    return None


def _stated_calendar(time: AxisValues) -> str:
    return str(time.attrs.get("calendar", "standard")).lower()


def dates_of(time: AxisValues, values: np.ndarray) -> np.ndarray:
    """Convert values in the units of `time` to dates, to the nearest second."""
    seconds = np.round(np.asarray(values, np.float64) * (tick(time) or 1)).astype(np.int64)
    return np.asarray(
        cftime.num2date(seconds, f"seconds since {time.units.split(' since ')[1]}", _stated_calendar(time))
    )


def text_of(time: AxisValues, value: float) -> str:
    """Write a value of `time` as a date if it is one."""
    with suppress(ValueError, OverflowError):
        if tick(time):
            return str(dates_of(time, np.array([value]))[0])
    return f"{value:.6g} {time.units}".rstrip()


def in_units_of(model: AxisValues, time: AxisValues) -> np.ndarray:
    """Convert dates to the units of `model`. Files of one series often count their times from different dates."""
    if model.units == time.units or not (model.is_dated and time.is_dated):
        return time.values
    name, own = _stated_calendar(model), _stated_calendar(time)
    dates = cftime.num2date(time.values, time.units, own if calendar(model) == calendar(time) else name)
    if own != name:  # counted from the year 1, the standard calendar and the proleptic one are two days apart
        parts = (date.to_tuple()[:7] for date in dates)
        dates = [cftime.datetime(y, m, d, h, n, s, micro, calendar=name) for y, m, d, h, n, s, micro in parts]
    return np.asarray(cftime.date2num(dates, model.units, name))


def parts_of(text: str) -> tuple[int, ...] | None:
    """Read the year, month and so on of a date such as 2019-03, 2019-03-01T06:00 or 2019030106, as far as it goes."""
    if not (match := re.fullmatch(DIGITS, text) or re.fullmatch(DASHED, text)):
        return None
    parts = tuple(int(part) for part in match.groups() if part)
    return parts if all(low <= part <= high for low, part, high in zip(FIRST, parts, LAST)) else None


def as_dates(time: AxisValues) -> AxisValues:
    """Give CF's units to dates that are written as text, as numpy's type, or as digits such as 20190301."""
    values, hours = time.values, np.zeros(len(time.values))
    if time.is_dated:
        return _without_rounding(time)
    if time.is_numeric and not re.search("%Y|yyyy|^(days?|date|1|none|)$", time.units, re.I):
        return time
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values, "s")
    elif time.is_numeric:
        if not (np.abs(values) >= 10**5).all() or (not time.units and (values % 1).any()):
            return time
        values, hours = values.astype(np.int64), np.round(values % 1 * 1440) / 60  # CDO adds the share of the day
        years, days = divmod(values, 1000)
        if ((years >= 1900) & (years < 2100) & (days >= 1) & (days <= 366)).all():  # 2019060 is the year's 60th day
            values, hours = years, hours + 24 * (days - 1)
    found = [parts_of(item.decode("latin-1") if isinstance(item, bytes) else str(item)) for item in values.tolist()]
    wholes = [(*parts, *FIRST[len(parts) :]) for parts in found if parts]
    try:
        name, units = _stated_calendar(time), "hours since 1970-01-01 00:00:00"
        dates = [cftime.datetime(y, m, d, h, n, s, calendar=name) for y, m, d, h, n, s in wholes]
    except ValueError:
        return time
    if not dates or len(dates) < len(found):
        return time
    hours += cftime.date2num(dates, units, name)
    return replace(
        time, values=hours if (hours % 1).any() else hours.astype(np.int64), attrs={**time.attrs, "units": units}
    )


def _without_rounding(time: AxisValues) -> AxisValues:
    """Restore whole hours or minutes. In float32, the days since 1850 are only right to some minutes."""
    if time.values.dtype.kind == "f" and time.values.dtype.itemsize == 4 and (seconds := tick(time)):
        for unit in (3600, 1800, 600, 60):
            whole = np.round(time.values.astype(np.float64) * seconds / unit) * unit / seconds
            if (whole.astype(np.float32) == time.values).all():
                return time if (whole == time.values).all() else replace(time, values=whole)
    return time


def between(time: AxisValues | None, first: Label, last: Label, key: str) -> range:
    """Find the frames from one label to another, both included. So "2019" stands for all of that year."""
    if time is None:
        raise UserError(f"{key} goes by dates, but the data has no coordinate of time.")
    if not (np.diff(time.values.astype(np.float64)) > 0).all():
        raise UserError(f"{key} needs times that increase. Sort them.")

    def place(label: Label, is_last: bool) -> int:
        search = bisect.bisect_right if is_last else bisect.bisect_left
        if label is None:
            return len(time.values) * is_last
        if not tick(time) and not isinstance(label, str):
            return search(time.values.tolist(), label + (1 if is_last else -1) * 1e-6 * (interval(time) or 1))
        if not tick(time) or not (parts := parts_of(str(label))):
            form = "a date such as 2019-03-01 or 2019-03-01T06" if tick(time) else "a number, as the file's times are"
            raise UserError(f"{key} has '{label}', which must be {form}.")
        return search(time.values, parts, key=lambda value: dates_of(time, value).item().to_tuple()[: len(parts)])

    return range(place(first, False), place(last, True))


def span_text(time: AxisValues | None) -> str:
    return " to ".join(dict.fromkeys(text_of(time, value) for value in time.values[[0, -1]])) if time else "?"


def seconds_in(duration: str) -> float:
    """Read a duration such as 6h, 30min or 1d."""
    import pandas  # which comes with xarray

    with suppress(ValueError, OverflowError):
        if (
            not duration.isdecimal()
            and (seconds := pandas.Timedelta(re.sub(r"(?<=[\d ])d$", "D", duration.lower())).total_seconds()) > 0
        ):
            return seconds
    raise UserError(f"data.time_step must be a duration such as 6h, 30min or 1d, but is '{duration}'.")


def interval(time: AxisValues | None) -> float | None:
    """Return the usual step between frames."""
    if time is None or not time.is_numeric or len(time.values) < 2:
        return time.step if time else None
    return np.sort(np.diff(time.values))[(len(time.values) - 2) // 2].item()


def same_step(one: float, other: float) -> bool:
    """Whether two steps in seconds are alike. Months are, and so are years."""
    return abs(one - other) <= 1e-3 * abs(one) or any(
        a <= min(one, other) and max(one, other) <= b for a, b in (MONTH, YEAR)
    )


def step_text(time: AxisValues, step: float) -> str:
    if not (seconds := tick(time)):
        return f"{step:.6g} {time.units.split(' since ')[0]}".rstrip()
    seconds = round(seconds * step, 3)
    unit, size = next(((u, n) for u, n in (("d", DAY), ("h", 3600), ("min", 60)) if not seconds % n), ("s", 1))
    return f"{seconds / size:g} {unit}"


def continued(time: AxisValues, places: np.ndarray) -> np.ndarray | None:
    """Return the values at these places, which may lie past the last; or None if nothing tells the step."""
    beyond = np.maximum(places - len(time.values) + 1, 0)
    if not beyond.any():
        return time.values[places]
    if (step := interval(time)) is None:
        return None
    known, seconds = time.values[places - beyond], step * (tick(time) or 0)
    known = known.astype(np.int64 if known.dtype.kind in "iu" else np.float64)
    months = next((n for n, (low, high) in ((1, MONTH), (12, YEAR)) if low <= seconds <= high), 0)
    recent = list(dates_of(time, time.values[-4:])) if months else []
    at_end = all(date.day == date.daysinmonth for date in recent)
    is_even = len({*np.diff(time.values[-4:])}) == 1 and len({date.day for date in recent}) > 1  # four weeks, say
    if not months or (is_even and not at_end):
        return known + beyond * step

    def later(count: int) -> cftime.datetime:
        year, month = divmod(recent[-1].month - 1 + count * months, 12)
        first = recent[-1].replace(year=recent[-1].year + year, month=month + 1, day=1)
        return first + timedelta(days=min(31 if at_end else recent[-1].day, first.daysinmonth) - 1)

    dates = [later(count) for count in beyond.ravel().tolist()]
    return np.where(beyond, np.reshape(cftime.date2num(dates, time.units, _stated_calendar(time)), beyond.shape), known)
