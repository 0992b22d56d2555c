"""Writes a model as YAML, or as an INI file that NNTrainer can read."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import wrap

from nntcli.config.source import DATA_SECTIONS, Notice
from nntcli.data.kinds import kind_of
from nntcli.errors import InputError
from nntcli.exchange.description import COMMENT, Description, Values

YAML_WIDTH = 100
MAX_LINE_LENGTH = 1000  # NNTrainer cannot read longer lines

# The keys that NNTrainer 0.6 has in the special sections.
NNTRAINER_KEYS = {
    "model": """loss epochs batch_size save_path save_best_path continue_train input_layers
        label_layers clip_grad_by_norm loss_scale memory_optimization fsu fsu_path fsu_lookahead
        model_tensor_type""",
    "optimizer": "type beta1 beta2 epsilon torch_ref weight_decay",
    "learning_rate_scheduler": """type learning_rate decay_rate decay_steps iteration
        max_learning_rate min_learning_rate""",
    **dict.fromkeys(DATA_SECTIONS, "type path buffer_size"),
}

# The layer settings that NNTrainer lacks: in any layer, and in layers of one type.
NNTCLI_ONLY_SETTINGS = re.compile(
    r"groups = .*|tied_to = .*|label_smoothing = .*|\w*activation = (relu6|hard_\w+)"
    r"|loss_reduction = .*|type = (kld.*|log_softmax|rescale|clip|leaky_relu|pad|resize)"
    r"|(reverse_summary|ceil_mode|output_padding|step|fixed_shape) = .*|(start|end)_index = -.*"
    r"|\w+_initializer = pytorch_uniform|learning_rate_factor = .*"
    r"|type = (rms_normalization|positional_embedding|sequence_pooling)"
)
NNTCLI_ONLY_SETTINGS_BY_TYPE = {
    "multi_head_attention": (
        r"causal_mask = true|input_layers = [^,]*|(rotary_\w+|num_key_value_heads|score_scale"
        r"|disable_output_bias|query_key_norm|epsilon) = .*"
    ),
    "gru": "bidirectional = true",
    "rnn": "bidirectional = true",
}

# NNTrainer lacks these keys but behaves as if they had these values, so they are left out.
IMPLIED_VALUES = {
    "groups": 1,
    "label_smoothing": 0,
    "loss_reduction": "sample_mean",
    "causal_mask": False,
    "reverse_summary": "last_step",
}


def yaml_text(description: Description, folder: Path) -> str:
    """Paths are written relative to `folder`, where the file will be."""
    special = {name: dict(values) for name, values in description.special.items()}
    if special.get("learning_rate_scheduler", {}).get("type") == "constant":
        schedule = special.pop("learning_rate_scheduler")
        special["optimizer"] |= {key: value for key, value in schedule.items() if key != "type"}
    lines = [f"{name}: {yaml_mapping(values, folder)}" for name, values in special.items()]
    return "\n".join([*lines, *yaml_layers(description.layers, folder), ""])


def yaml_layers(layers: dict[str, Values], folder: Path, indent: str = "") -> Iterator[str]:
    """The lines of `layers:`, with those of a block nested in it."""
    yield f"{indent}layers:"
    for name, values in layers.items():
        own: Values = {"name": name} | values
        for line in wrap(own.pop(COMMENT, ""), YAML_WIDTH - len(indent) - 4):
            yield f"{indent}  # {line}"
        if own.pop("standardization", False):
            own["standardization"] = "nntrainer"
        if inner := own.pop("layers", None):
            first, *others = _yaml_pairs(own, folder)
            yield f"{indent}  - {first}"
            yield from (f"{indent}    {pair}" for pair in others)
            yield from yaml_layers(inner, folder, f"{indent}    ")
        else:
            yield from _in_braces(_yaml_pairs(own, folder), f"{indent}  - ")


def _in_braces(pairs: list[str], start: str) -> list[str]:
    """The lines of a mapping that follows `start`. They break only between pairs."""
    lines = [f"{start}{{{pairs[0]}"]
    for pair in pairs[1:]:
        if len(f"{lines[-1]}, {pair},") <= YAML_WIDTH:
            lines[-1] += f", {pair}"
        else:
            lines[-1] += ","
            lines.append(f"{' ' * len(start)} {pair}")
    lines[-1] += "}"
    return lines


def yaml_mapping(values: Values, folder: Path) -> str:
    return f"{{{', '.join(_yaml_pairs(values, folder))}}}"


def _yaml_pairs(values: Values, folder: Path) -> list[str]:
    return [f"{key}: {_yaml_value(value, folder)}" for key, value in values.items()]


def _yaml_value(value: object, folder: Path) -> str:
    items = [_quoted_if_needed(item) for item in _items(value, folder)]
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"


def _quoted_if_needed(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./-]([\w./:+()=-]*[\w.)/-])?", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def ini_text(description: Description, folder: Path, notice: Notice) -> str:
    """Keys that NNTrainer's special sections lack go before the first section, which it skips."""
    preamble: list[str] = []
    lines: list[str] = []
    for name, values in description.special.items():
        known, unknown = _split_special_section(name, values)
        preamble += [f"{name}.{setting}" for setting in _settings(unknown, folder)]
        if known:
            header = name.replace("learning_rate_scheduler", "LearningRateScheduler")
            lines += ["", f"[{header}]", *_settings(known, folder)]
    schedule = description.special.get("learning_rate_scheduler", {})
    if "max_learning_rate" in schedule and "decay_steps" not in schedule:
        notice(f"NNTrainer cannot run a {schedule['type']} schedule without 'decay_steps'.")
    if preamble:
        keys = ", ".join(text.partition(" ")[0] for text in preamble)
        notice(f"NNTrainer lacks these keys and will skip them: {keys}.")
        preamble.insert(0, "# Only nntcli reads the keys before the first section.")
    for name, values in description.layers.items():
        stated = {
            "shared_from" if key == "weight_prefix" else key: value
            for key, value in values.items()
            if (key, value) not in IMPLIED_VALUES.items()
        }
        lines += ["", f"[{name}]"]
        for setting in _settings(stated, folder):
            lines.append(setting)
            if _nntrainer_lacks(values["type"], setting):
                notice(f"NNTrainer cannot run [{name}], which has `{setting}`.")
    return "\n".join(map(_continued, preamble + lines)).lstrip() + "\n"


def _split_special_section(name: str, values: Values) -> tuple[Values, Values]:
    """The section's values that NNTrainer knows, and those that it does not."""
    if name not in NNTRAINER_KEYS:
        return values, {}
    if name in DATA_SECTIONS:
        if kind_of(values["path"], values.get("type")) != "records":
            return {}, values
        values = {"type": "file"} | values
    keys = NNTRAINER_KEYS[name].split()
    known = {key: value for key, value in values.items() if key in keys}
    return known, {key: value for key, value in values.items() if key not in keys}


def _nntrainer_lacks(layer_type: str, setting: str) -> bool:
    if setting.startswith("lora_"):
        return layer_type != "fully_connected" or setting.startswith("lora_initializer")
    if re.fullmatch(NNTCLI_ONLY_SETTINGS_BY_TYPE.get(layer_type, ""), setting):
        return True
    return bool(NNTCLI_ONLY_SETTINGS.fullmatch(setting))


def _continued(line: str) -> str:
    """A line that is too long is continued on the next with a backslash."""
    return "\\\n".join(wrap(line, MAX_LINE_LENGTH, drop_whitespace=False))


def _settings(values: Values, folder: Path) -> Iterator[str]:
    for key, value in values.items():
        text = ",".join(_items(value, folder))
        if re.search(r"""["|\n]|\\$""", text):
            raise InputError(key, f"an INI file cannot hold the value {text!r}", "Use YAML.")
        yield f'{key} = "{text}"' if re.search("[#;']", text) else f"{key} = {text}"


def _items(value: object, folder: Path) -> list[str]:
    if type(value) in (tuple, list):
        assert isinstance(value, tuple | list)
        return [text for item in value for text in _items(item, folder)]
    if isinstance(value, Path):
        return [os.path.relpath(value.resolve(), folder.resolve())]
    if isinstance(value, bool):
        return [str(value).lower()]
    return [str(value).removesuffix(".0") if isinstance(value, float) else str(value)]
