from nntcli.cli.reports.epoch_lines import _labelled
from nntcli.training.epoch_log import Epoch


def test_a_slow_epoch_has_a_speed_above_zero():
    epoch = Epoch(number=1, train_loss=1.0, seconds=8.0, samples=2, valid=None)
    assert _labelled("1/1", epoch)[-1] == ["0.25 samples/s"]
