"""The CPU engine: a folder for each family of kernels, with its schedule.

Only the kernels import Numba, and only a child process imports them: `python -m nntcli.kernels`.
"""
