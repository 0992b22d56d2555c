"""Chooses the starter for a task."""

from nntcli.data.task import Task
from nntcli.exchange.starters.anomalies import anomaly_design
from nntcli.exchange.starters.dense import dense_design
from nntcli.exchange.starters.design import Design, Overrides
from nntcli.exchange.starters.forecasts import can_repeat_season, forecast_design
from nntcli.exchange.starters.pictures import MIN_PICTURE_SIDE, picture_design
from nntcli.exchange.starters.sound import sound_design
from nntcli.exchange.starters.tables import table_design
from nntcli.exchange.starters.windows import window_design


def design_for(task: Task, overrides: Overrides) -> Design:
    if task.sample_rate:
        return sound_design(task, overrides)

    if task.sets["train_set"].get("reconstruct"):
        return anomaly_design(task, overrides)

    if task.is_sequence and can_repeat_season(task, overrides):
        return forecast_design(task, overrides)

    if task.is_sequence:
        return window_design(task, overrides)

    if task.shape.size == task.shape.width:
        return table_design(task, overrides)

    if min(task.shape.height, task.shape.width) >= MIN_PICTURE_SIDE:
        return picture_design(task, overrides)

    return dense_design(task, overrides)
