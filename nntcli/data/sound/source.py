"""Opens a folder of sounds as a data set. They are decoded into the cache as float32 clips."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any

from numpy.typing import NDArray

from nntcli import system
from nntcli.data.cache import decoded
from nntcli.data.folder_sets import Listing, Samples, list_files, open_folder_set, write_records
from nntcli.data.folders import SOUNDS, Source, name_of, survey
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Port
from nntcli.data.preparation import misfit
from nntcli.data.sound.clips import Clips
from nntcli.data.stored import FLOAT32
from nntcli.errors import InputError
from nntcli.memory.allowance import Need, check_room

CUT = (
    "{count:,} sound(s) are longer than the model's {clips}, such as {example}. "
    "The loudest part of each is used."
)
SILENT = "{count:,} sound(s) are silent, or their channels cancel out, such as {example}."


def open_sound_set(source: Source, opening: Opening) -> Opened:
    clips = _clips_for(opening.ports.inputs[0], name_of(source))
    if (trained := opening.preparation.clips) and trained != clips:
        if trained.sample_rate != clips.sample_rate:
            raise misfit("", f"it is for sound at {trained.sample_rate:,} Hz")
        opening.listener.notice(f"The weights were trained on clips of {trained}, not {clips}.")

    def decode(source: Source, port: Port, classes: Sequence[str], labelled: bool) -> Samples:
        listing = list_files(source, SOUNDS, labelled, classes, opening.listener)
        return _open_clips(listing, port, clips, opening)

    preparation = replace(opening.preparation, clips=clips)
    return open_folder_set(source, SOUNDS, opening._replace(preparation=preparation), decode)


def sounds_need(source: Source, port: Port, labelled: bool) -> Need:
    """Estimates the memory to decode the sounds, without opening any."""
    where, found = name_of(source), survey(source, SOUNDS, labelled)
    clips = _clips_for(port, where)
    return system.run_in_child(lambda: _decoding_need(found.sorting_bytes, where, clips))


def _clips_for(port: Port, where: str) -> Clips:
    if not port.sample_rate:
        cause = f"these are sounds, but no log_mel layer reads [{port.layer}]"
        raise InputError(where, cause, "`nntcli init FOLDER` writes a model for sounds.")
    return Clips(port.sample_rate, port.shape.size)


def _decoding_need(listing_bytes: int, where: str, clips: Clips) -> Need:
    """Call it in a child process, since it imports the decoder."""
    from nntcli.data.sound.decoding import needed_bytes

    held = system.resident_bytes() + listing_bytes
    return Need(where, "decoding these sounds", needed_bytes(clips), held)


def _open_clips(listing: Listing, port: Port, clips: Clips, opening: Opening) -> Samples:
    def decode(file: IO[bytes]) -> tuple[str, list[str]]:
        from nntcli.data.sound.decoding import read_clip

        counts: Counter[str] = Counter()
        examples: dict[str, str] = {}

        def read(name: str) -> NDArray[Any]:
            clip, is_cut = read_clip(name, clips)
            if remark := SILENT if not clip.any() else CUT if is_cut else "":
                counts[remark] += 1
                examples.setdefault(remark, name)
            return clip

        check_room(_decoding_need(listing.found.sorting_bytes, listing.where, clips))
        digest = write_records(file, listing.records(read, opening.listener), FLOAT32)
        listing.write_names(file, clips.length * FLOAT32.itemsize)
        return str(digest), [
            remark.format(count=count, example=examples[remark], clips=clips)
            for remark, count in counts.items()
        ]

    key = "sounds", listing.found.stamp, clips, listing.classes
    file, (digest, remarks) = decoded(key, decode, opening.files)
    for remark in remarks:
        opening.listener.notice(f"{listing.where}: {remark}")
    return listing.stored(file, port.shape, FLOAT32, digest)
