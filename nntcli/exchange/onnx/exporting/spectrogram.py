"""The log-mel spectrogram as ONNX operators.

The transform is a strided convolution. More runtimes have that than have the operator STFT.
"""

from nntcli.exchange.onnx.exporting.builder import Value
from nntcli.exchange.onnx.exporting.layers import SAMPLE_AXES, Call, exports
from nntcli.exchange.onnx.log_mel import filters, filters_name, waves
from nntcli.layers.spectrogram import SILENCE, LogMel


@exports("log_mel")
def _log_mel(call: Call) -> Value:
    layer: LogMel = call.keys
    builder = call.x.builder
    spectrum = call.x.then("Conv", builder.shared(waves(layer)), strides=[1, layer.hop])
    real, imaginary = (spectrum * spectrum).parts(1, 2)  # each is N:bins:1:frames
    power = (real + imaginary).transpose(0, 2, 3, 1)
    mel = power @ builder.value(filters(layer), filters_name(layer))
    if not layer.dynamic_range:
        return (mel + layer.epsilon).then("Log")
    floor = mel.then("ReduceMax", SAMPLE_AXES) * layer.floor_ratio + SILENCE
    return (mel / floor + 1.0).then("Log")
