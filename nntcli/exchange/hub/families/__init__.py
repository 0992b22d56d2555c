"""One short mapping for each family of architectures."""

from nntcli.exchange.hub.families.bert import Bert, Roberta, XlmRoberta
from nntcli.exchange.hub.families.distilbert import DistilBert
from nntcli.exchange.hub.families.family import Family
from nntcli.exchange.hub.families.gpt2 import Gpt2
from nntcli.exchange.hub.families.llama import Llama, Qwen2, Qwen3
from nntcli.exchange.hub.families.vit import Dinov2, Vit

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": Gpt2,
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
    "distilbert": DistilBert,
    "vit": Vit,
    "dinov2": Dinov2,
}
"""By the `model_type` of config.json."""
