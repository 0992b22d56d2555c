import pickle

from nntcli.errors import InputError, KeyHint


def test_a_key_hint_is_written_for_a_file_or_for_the_command_line():
    hint = KeyHint("Use {}, or list it in {}.", ("decimal", "comma"), "ignore")
    # Errors reach `init` from a child process, by pickle.
    error = pickle.loads(pickle.dumps(InputError("t.csv", "a bad cell", hint)))
    assert str(error) == "t.csv: a bad cell. Use `decimal = comma`, or list it in 'ignore'."
    assert error.key_hint.as_options("train_set") == (
        "Use `--set train_set.decimal=comma`, or list it in `--set train_set.ignore=VALUE`."
    )
