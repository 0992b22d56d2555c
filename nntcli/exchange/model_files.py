"""Writes a model as YAML, or as an INI that keeps to NNTrainer's rules."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import wrap

from nntcli.config.source import DATA_SECTIONS, Notice
from nntcli.data.kinds import kind_of
from nntcli.errors import InputError
from nntcli.exchange.description import Description, Values

LINE_LETTERS = 1000  # NNTrainer reads no longer line

# What NNTrainer 0.6 has of the special sections, and what it lacks of the layers.
NNTRAINER_KEYS = {
    "model": """loss epochs batch_size save_path save_best_path continue_train input_layers
        label_layers clip_grad_by_norm loss_scale memory_optimization fsu fsu_path fsu_lookahead
        model_tensor_type""",
    "optimizer": "type beta1 beta2 epsilon torch_ref weight_decay",
    **dict.fromkeys(DATA_SECTIONS, "type path buffer_size"),
}
OWN_LAYER_SETTINGS = re.compile(
    r"groups = .*|tied_to = .*|label_smoothing = .*|\w*activation = (relu6|hard_\w+)"
    r"|loss_reduction = .*|type = (kld.*|log_softmax|rescale|clip|leaky_relu|pad|resize)"
    r"|(reverse_summary|ceil_mode|output_padding|step|fixed_shape) = .*|(start|end)_index = -.*"
)
OWN_SETTINGS_BY_TYPE = {
    "multi_head_attention": r"causal_mask = true|lora_\w+ = .*",
    "gru": "bidirectional = true",
    "rnn": "bidirectional = true",
}

# NNTrainer lacks these keys but works as with these values, so they are left out.
IMPLIED_VALUES = {
    "groups": 1,
    "label_smoothing": 0,
    "loss_reduction": "sample_mean",
    "causal_mask": False,
    "reverse_summary": "last_step",
}


def yaml_text(description: Description, folder: Path) -> str:
    """Paths start at `folder`, where the file will be."""
    special = {name: dict(values) for name, values in description.special.items()}
    if special.get("learning_rate_scheduler", {}).get("type") == "constant":
        special["optimizer"]["learning_rate"] = special.pop("learning_rate_scheduler")[
            "learning_rate"
        ]
    lines = [f"{name}: {yaml_mapping(values, folder)}" for name, values in special.items()]
    lines.append("layers:")
    for name, values in description.layers.items():
        own = {key: value for key, value in values.items() if key != "standardization"}
        own |= {"standardization": "nntrainer"} if values.get("standardization") else {}
        lines.append(f"  - {yaml_mapping({'name': name} | own, folder)}")
    return "\n".join([*lines, ""])


def yaml_mapping(values: Values, folder: Path) -> str:
    return f"{{{', '.join(f'{key}: {_yaml_value(v, folder)}' for key, v in values.items())}}}"


def _yaml_value(value: object, folder: Path) -> str:
    quoted = [
        item
        if re.fullmatch(r"[\w./-]([\w./:+()-]*[\w.)/-])?", item) and item.lower() != "null"
        else json.dumps(item, ensure_ascii=False)
        for item in _items(value, folder)
    ]
    return quoted[0] if len(quoted) == 1 else f"[{', '.join(quoted)}]"


def ini_text(description: Description, folder: Path, notice: Notice) -> str:
    """Keys of the special sections that NNTrainer lacks stand first, where it skips them."""
    preamble, lines = [], []
    for name, values in description.special.items():
        known = NNTRAINER_KEYS[name].split() if name in NNTRAINER_KEYS else list(values)
        if name in DATA_SECTIONS:
            is_raw = kind_of(values["path"], values.get("type")) == "records"
            known, values = known * is_raw, {"type": "file"} | values if is_raw else values
        settings = dict(zip(values, _settings(values, folder), strict=True))
        preamble += [f"{name}.{text}" for key, text in settings.items() if key not in known]
        header = name.replace("learning_rate_scheduler", "LearningRateScheduler")
        lines += ["", f"[{header}]", *(settings[key] for key in values if key in known)] * bool(
            known
        )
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
        own = list(_settings(stated, folder))
        lines += ["", f"[{name}]", *own]
        for setting in own:
            is_own = re.fullmatch(OWN_SETTINGS_BY_TYPE.get(values["type"], ""), setting)
            if is_own or OWN_LAYER_SETTINGS.fullmatch(setting):
                notice(f"NNTrainer cannot run [{name}], which has `{setting}`.")
    pieces = (wrap(line, LINE_LETTERS, drop_whitespace=False) for line in (*preamble, *lines))
    return "\n".join(map("\\\n".join, pieces)).lstrip() + "\n"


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
