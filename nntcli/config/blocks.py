"""A backbone as a block: its names get the section's as a prefix, and it can be unrolled."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from nntcli.config.keys import Keys
from nntcli.config.mistakes import Mistakes
from nntcli.config.source import Entry, Section, plain_name
from nntcli.config.values import Connection, Connections, Count, Flag, Shapes, Text
from nntcli.wording import nearest


class BlockKeys(Keys):
    input_layers: Connections = ()
    shared_from: Text | None = None
    unroll_for: Count | None = None
    input_is_sequence: Connections = ()
    recurrent_input: Connections = ()
    recurrent_output: Connections = ()
    as_sequence: Flag = False


class _Wiring(Keys):
    input_layers: Connections = ()
    input_shape: Shapes = ()


def instantiate(
    section: Section,
    keys: BlockKeys,
    inner: list[Section],
    previous: str | None,
    outer: set[str],
    most_layers: int,
) -> list[Section]:
    """The block's layers, and last an identity with the section's own name."""
    if (keys.unroll_for or 1) * len(inner) > most_layers:
        raise section.error("unroll_for", f"a model may have at most {most_layers:,} layers")
    return list(_Block(section, keys, inner, previous, outer).layers())


def check_sharing(blocks: list[Section], mistakes: Mistakes) -> None:
    """A block's `shared_from` must be another block's name, or its `shared_from` too."""
    scopes = [
        plain_name(block.entries["shared_from"].text)
        if "shared_from" in block.entries
        else block.name
        for block in blocks
    ]
    uses = Counter(scopes)
    for block, scope in zip(blocks, scopes, strict=True):
        if block.dialect.is_strict and scope not in ("", block.name) and uses[scope] == 1:
            hint = nearest(scope, uses.keys() - {scope}) or "Remove it, and set 'scope' instead."
            cause = f"shares its weights with nobody: no other block has those of '{scope}'"
            mistakes.add(block.error("shared_from", cause, hint))


def feed(layer: Section, input_layers: Entry) -> None:
    """Make what was an input of its own file read other layers."""
    layer.entries["input_layers"] = input_layers
    layer.entries.pop("input_shape", None)
    if layer.type == "input" and not layer.entries.keys() & {"normalization", "standardization"}:
        layer.entries["type"] = Entry("identity", layer.origin)


class _Block:
    def __init__(
        self,
        section: Section,
        keys: BlockKeys,
        inner: list[Section],
        previous: str | None,
        outer: set[str],
    ) -> None:
        self._section, self._keys, self._inner = section, keys, inner
        self._wiring = {layer.name: _Wiring.parse(layer, others=layer.entries) for layer in inner}
        self._outer = outer - self._wiring.keys()
        # Its ports are its `input` layers, or else its first layer.
        ports = [layer.name for layer in inner if layer.type == "input"]
        given = keys.input_layers or ((Connection(previous),) if previous else ())
        if ports and len(given) > len(ports):
            raise section.error(
                "input_layers", f"the block has only these inputs: {', '.join(ports)}"
            )
        self._sources = {port: [source] for port, source in zip(ports, given, strict=False)}
        self._sources = self._sources if ports else {inner[0].name: list(given)}
        self._ports = ports or [inner[0].name]
        for key, names in (
            ("input_is_sequence", self._sources),
            ("recurrent_input", self._ports),
            ("recurrent_output", self._wiring),
        ):
            for name, _ in getattr(keys, key):
                if name not in names:
                    raise section.error(key, f"'{name}' cannot be in {key}", nearest(name, names))
        if len(keys.recurrent_input) != len(keys.recurrent_output):
            raise section.error(
                "recurrent_output", "it needs one output for each 'recurrent_input'"
            )

    def layers(self) -> Iterator[Section]:
        keys, name = self._keys, self._section.name
        sources, ends = dict(self._sources), []
        sequences = [port for port, _ in keys.input_is_sequence]
        for port in sequences:
            steps = keys.unroll_for or 1
            yield self._new(
                f"{name}/{port}_steps", sources[port], type="split", axis=2, split_number=steps
            )
        for port, _ in keys.recurrent_input:
            if port not in sources:
                yield self._zero_state(port)
                sources[port] = [Connection(f"{name}/{port}_start")]
        for step in range(keys.unroll_for or 1):
            sources |= {port: [Connection(f"{name}/{port}_steps", step)] for port in sequences}
            yield from (self._copy(layer, step, sources) for layer in self._inner)
            ends.append(self._scoped(Connection(self._inner[-1].name), step))
            pairs = zip(keys.recurrent_input, keys.recurrent_output, strict=True)
            sources |= {port: [self._scoped(output, step)] for (port, _), output in pairs}
        if keys.as_sequence:
            yield self._new(name, ends, type="concat", axis=2)
        else:
            yield self._new(name, ends[-1:], type="identity")

    def _copy(self, layer: Section, step: int, sources: Mapping[str, list[Connection]]) -> Section:
        keys, own = self._keys, self._wiring[layer.name]
        copy = replace(
            layer,
            name=self._scoped(Connection(layer.name), step).layer,
            entries=dict(layer.entries),
        )
        if given := sources.get(layer.name):
            feed(copy, Entry(_listed(given), self._section.origin_of("input_layers")))
        elif own.input_layers:
            inputs = _listed(self._scoped(source, step) for source in own.input_layers)
            copy.entries["input_layers"] = Entry(inputs, layer.origin_of("input_layers"))
        key = "weight_prefix" if "weight_prefix" in layer.entries else "shared_from"
        scope = layer.entries.get(key, Entry(layer.name, layer.origin, is_implied=True))
        if plain_name(scope.text) not in self._outer:
            scope = scope._replace(text=f"{keys.shared_from or self._section.name}/{scope.text}")
        copy.entries[key] = scope
        if keys.unroll_for and layer.type == "zoneout_lstmcell":
            times = {"timestep": step, "max_timestep": keys.unroll_for}
            copy.entries |= {key: Entry(str(number), layer.origin) for key, number in times.items()}
        return copy

    def _scoped(self, source: Connection, step: int) -> Connection:
        """A name that the block does not have is an outer layer's."""
        if source.layer not in self._wiring:
            return source
        suffix = f"/{step}" if self._keys.unroll_for else ""
        return source._replace(layer=f"{self._section.name}/{source.layer}{suffix}")

    def _zero_state(self, port: str) -> Section:
        if not (shapes := self._wiring[port].input_shape):
            hint = (
                f"Give '{port}' an 'input_shape' to start from zeros, or add it to 'input_layers'."
            )
            raise self._section.error("recurrent_input", f"'{port}' has no first value", hint)
        name = f"{self._section.name}/{port}_start"
        return self._new(
            name, (), type="weight", dim=shapes[0], weight_initializer="zeros", trainable=False
        )

    def _new(self, name: str, inputs: Iterable[Connection], **keys: object) -> Section:
        texts = keys | ({"input_layers": listed} if (listed := _listed(inputs)) else {})
        entries = {key: Entry(str(text), self._section.origin) for key, text in texts.items()}
        return replace(self._section, name=name, entries=entries)


def _listed(connections: Iterable[Connection]) -> str:
    return ",".join(map(str, connections))
