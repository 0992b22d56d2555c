"""Train neural networks on CPUs and small devices, from the command line."""

from typing import TYPE_CHECKING

from nntcli.errors import InputError, NntcliError, RunError

if TYPE_CHECKING:
    from nntcli.api.network import Network

__all__ = ["InputError", "Network", "NntcliError", "RunError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Imported on first use, so that `nntcli --help` needs no NumPy."""
    if name != "Network":
        raise AttributeError(name)
    from nntcli.api.network import Network

    return Network
