"""The starter for forecasts: the last season, plus corrections that are learned from changes.

A change is the difference between a row and the one a season before it. Without a season, it is the
difference from the previous row. The corrections are linear and have no bias, so the model is as
good at levels and sizes that training did not see. They start at zero, so it needs few samples.
"""

from math import ceil

from nntcli.config.data_sets import Scaling
from nntcli.config.values import Shape
from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.starters.design import Design, Overrides, annealed_sections, input_layer

RECENT_ROWS = 4
LEARNING_RATE = 0.01
SHARED_RATE = 3
SAMPLES_PER_WEIGHT = 8  # that it takes to learn from every row of a seasonal window
RIDGE = 40  # the decay of other columns' weights, for each weight per sample

FROM_ZERO = {"weight_initializer": "zeros", "disable_bias": True}


def can_repeat_season(task: Task, overrides: Overrides) -> bool:
    """Whether the window has the numbers to forecast, scaled as the label is, and some changes."""
    has_own_scaling = {*Scaling.declared(), "standardize_labels"} & {
        *overrides.get("train_set", {})
    }
    has_numbers = task.label_start is not None and not task.target.has_classes
    return has_numbers and task.shape.height > task.season and not has_own_scaling


def forecast_design(task: Task, overrides: Overrides) -> Design:
    rows, season, labels = task.shape.height, task.season, task.target.size
    before = f"the one {season} before it" if season > 1 else "the previous one"
    layers: list[Values | str] = [
        "A sample is 1:rows:columns.",
        input_layer(task),
        f"The changes: each row minus {before}.",
        _rows("later", "input", start=season + 1),
        _rows("earlier", "input", end=rows - season + 1),
        {"name": "changes", "type": "subtract", "input_layers": ["later", "earlier"]},
    ]
    series, changes, has_others = "input", "changes", task.shape.width > labels
    if has_others:
        layers.append("Only the columns that are forecast.")
        layers += [_label_columns(task, "series", series), _label_columns(task, "own", changes)]
        series, changes = "series", "own"
    layers += [f"It starts from the last {'season' if season > 1 else 'row'}."]
    layers += [_rows("last", series, start=-season)]
    is_blended = season > 1 and rows % season == 0
    if is_blended:
        layers += _blend(task, series)
    layers += _repeat(task, "season" if is_blended else "last")

    recent, terms = min(RECENT_ROWS, rows - season), ["repeated", "recent"]
    layers += ["A correction from the last few changes."]
    layers += [_rows("last_changes", changes, start=-recent) | {"flatten": True}]
    if is_blended:
        layers += [
            "It also sees how the seasons' levels differ, which shows a trend.",
            {"name": "trend", "type": "flatten", "input_layers": ["levels"]},
            {"type": "concat", "input_layers": ["last_changes", "trend"]},
        ]
    layers += _correction(task, "recent")
    weights = (rows - season) * labels
    if not is_blended or task.samples >= SAMPLES_PER_WEIGHT * weights:
        terms.append("history")
        layers += [
            "Another from the whole window. It has many weights, so they learn slowly.",
            {"type": "flatten", "input_layers": [changes]},
            *_correction(task, "history", learning_rate_factor=_shared_rate(weights)),
        ]
    if has_others:
        terms.append("others")
        layers += _other_columns(task, recent)
    layers.append({"name": "output", "type": "addition", "input_layers": terms})
    optimizer = {"type": "adam", "learning_rate": LEARNING_RATE}
    return Design(annealed_sections(task, overrides, optimizer), layers)


def _blend(task: Task, series: str) -> list[Values | str]:
    """Averages out the last season's noise. The layers end in `season`, and include `levels`."""
    rows, season = task.shape.height, task.season
    by_season = Shape(rows // season - 1, season, task.target.size)
    return [
        "The shapes of earlier seasons are blended in, with one weight for each.",
        _rows("past", series, end=rows - season + 1),
        {"name": "seasons", "type": "reshape", "target_shape": by_season},
        {"name": "offsets", "type": "subtract", "input_layers": ["seasons", "last"]},
        {"name": "levels", "type": "reduce_mean", "axis": 2},
        {"type": "subtract", "input_layers": ["offsets", "levels"]},
        {"name": "blend", "type": "conv2d", "filters": 1, "kernel_size": (1, 1), **FROM_ZERO},
        {"name": "season", "type": "add", "input_layers": ["last", "blend"]},
    ]


def _repeat(task: Task, source: str) -> list[Values]:
    """Repeats the layer before, named `source`, until there is a row for each step."""
    keys, season = task.sets["train_set"], task.season
    first, steps = (keys["horizon"] - 1) % season, keys["steps"]
    if season == 1:
        return [{"name": "repeated", "type": "pad", "height": (0, steps - 1), "mode": "edge"}]
    layers: list[Values] = []
    if (copies := ceil((first + steps) / season)) > 1:
        layers.append({"type": "concat", "axis": 2, "input_layers": [source] * copies})
    return [*layers, _rows("repeated", None, first + 1, first + steps + 1)]


def _other_columns(task: Task, recent: int) -> list[Values | str]:
    weights = recent * task.shape.width
    outputs = task.sets["train_set"]["steps"] * task.target.size
    decay = _rounded(RIDGE * weights / task.samples / outputs)
    return [
        "One from all columns. The decay keeps those that do not help from adding noise.",
        _rows("all_changes", "changes", start=-recent) | {"flatten": True},
        *_correction(
            task, "others", learning_rate_factor=_shared_rate(weights), weight_decay=decay
        ),
    ]


def _correction(task: Task, name: str, **keys: float) -> list[Values]:
    steps, labels = task.sets["train_set"]["steps"], task.target.size
    dense = {"type": "fully_connected", "unit": steps * labels, **FROM_ZERO, **keys}
    if steps == 1:
        return [{"name": name, **dense}]
    return [dense, {"name": name, "type": "reshape", "target_shape": Shape(1, steps, labels)}]


def _rows(name: str, source: str | None, start: int = 1, end: int | None = None) -> Values:
    layer = {"name": name, "type": "slice", "input_layers": source and [source], "axis": 2}
    layer |= {"start_index": start, "end_index": end}
    return {key: value for key, value in layer.items() if value}


def _label_columns(task: Task, name: str, source: str) -> Values:
    assert task.label_start is not None
    start = task.label_start + 1
    return _rows(name, source, start, start + task.target.size) | {"axis": 3}


def _shared_rate(weights: int) -> float:
    """Adam moves all weights about equally fast, so many together must move slowly."""
    return _rounded(min(SHARED_RATE / weights, 1))


def _rounded(number: float) -> float:
    return float(f"{number:.1g}")
