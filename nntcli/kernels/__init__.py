"""The only code that imports Numba. It runs in a child process: `python -m nntcli.kernels`."""
