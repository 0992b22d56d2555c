"""The models that `nntcli init` writes: a file for each kind of data, and `text` to write them."""
