"""Settings of NNTrainer's that nntcli does not support, each with an alternative."""

import re

from nntcli.config.source import Section, normalized_name

QUANTIZED = r".*(int|bcq|q\d).*"
OTHER_QUANTIZED = r".*(qint(?!8)|uint|bcq|q(?!4_0)\d).*"
OWN_QUANTIZED = "The quantized types are QINT8 and Q4_0"
EXTERNAL = "Write its layers in an INI or YAML file, and name that as the backbone."

# Each row has a key, a regular expression for its unsupported values, and a hint.
UNSUPPORTED = (
    ("model_tensor_type", OTHER_QUANTIZED, f"{OWN_QUANTIZED}, as in QINT8-FP32."),
    ("weight_dtype", OTHER_QUANTIZED, f"{OWN_QUANTIZED}."),
    ("tensor_dtype", QUANTIZED, "Only a product's weights can be quantized: use BF16 or FP16."),
    ("hidden_state_activation", "softmax", "Use an element-wise function, such as tanh."),
    ("recurrent_activation", "softmax", "Use an element-wise function, such as sigmoid."),
    ("engine", "gpu|qnn", "Use `engine = cpu`, or remove the key."),
    ("backbone", r".*\.onnx", "Convert it with `nntcli import`, and name the YAML file here."),
    ("backbone", r".*\.(safetensors|bin)", "Name a model file here, and weights in 'pretrained'."),
    ("backbone", r"(?!.*\.(ini|yaml|yml)$).*", EXTERNAL),
    ("type", "backbone_tflite|backbone_nnstreamer", EXTERNAL),
    ("type", "tensor", "For a constant or trained tensor, use `type = weight`."),
    ("type", "time_dist", "Set `distribute = true` on the layer itself."),
    ("type", "depthwiseconv2d", "Use conv2d, with as many `groups` as channels."),
    (
        "type",
        "cross",
        "Use cross_softmax or cross_sigmoid, or `loss = cross` in the model section.",
    ),
)


def refuse_unsupported(section: Section, key: str) -> None:
    if key not in section.entries:
        return
    text = section.entries[key].text
    for each, values, advice in UNSUPPORTED:
        if each == key and re.fullmatch(values, normalized_name(text)):
            raise section.error(key, f"`{key} = {text}` cannot run here", advice)
