"""Blocks: backbones whose layer names are prefixed with the section's name.

A block can be used several times, can share weights with another block, can be repeated with new
weights each time, and can be unrolled over time steps to build a recurrent network.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from nntcli.config.keys import Keys
from nntcli.config.mistakes import Mistakes
from nntcli.config.source import Entry, Section, normalized_name
from nntcli.config.values import Connection, Connections, Count, Flag, Shapes, Text
from nntcli.wording import nearest


class BlockKeys(Keys):
    input_layers: Connections = ()
    """What feeds the block's `input` layers, in order, or else its first layer."""
    shared_from: Text | None = None
    """Use the weights of the block with this name, or of others that give the same value."""
    repeat: Count | None = None
    """Make this many blocks in a row, each with weights of its own."""
    unroll_for: Count | None = None
    """Run the block for this many time steps, with one set of weights."""
    input_is_sequence: Connections = ()
    """The inputs of the block that get one row, along H, at each time step."""
    recurrent_input: Connections = ()
    """The inputs of the block that carry a state from one time step to the next. One that
    `input_layers` does not reach starts as zeros of its `input_shape`."""
    recurrent_output: Connections = ()
    """The outputs that feed `recurrent_input` at the next time step, in the same order."""
    as_sequence: Flag = False
    """Whether to output every time step, along H, and not only the last."""


class _Wiring(Keys):
    input_layers: Connections = ()
    input_shape: Shapes = ()


def instantiate(
    section: Section,
    keys: BlockKeys,
    inner: list[Section],
    previous: str | None,
    outer: set[str],
    max_layers: int,
) -> list[Section]:
    """Returns the block's layers. The last one is its output, and has the section's own name.

    `outer` has the names of the sections beside it. The names of its repeats are added to them.
    """
    if (keys.repeat or 1) * (keys.unroll_for or 1) * len(inner) > max_layers:
        key = "repeat" if keys.repeat else "unroll_for"
        raise section.error(key, f"a model may have at most {max_layers:,} layers")
    if not keys.repeat:
        return list(_Block(section, keys, inner, previous, outer).layers())
    layers: list[Section] = []
    for number in range(keys.repeat):
        name = f"{section.name}{number}"
        if name in outer:
            cause = f"one of its repeats would be named '{name}', as another layer is"
            raise section.error("repeat", cause, "Rename one of them.")
        outer.add(name)
        scope = keys.shared_from and f"{keys.shared_from}{number}"
        copy = replace(section, name=name, unnumbered_name=section.name)
        layers += _Block(copy, replace(keys, shared_from=scope), inner, previous, outer).layers()
        # The next repeat reads this one, and the same further inputs.
        keys = replace(keys, input_layers=(Connection(name), *keys.input_layers[1:]))
    return [*layers, _new_layer(section, section.name, keys.input_layers[:1], type="identity")]


def check_sharing(blocks: list[Section], mistakes: Mistakes) -> None:
    """Reports a `shared_from` that matches no other block's name or `shared_from`."""
    scopes = [_weight_scope(block) for block in blocks]
    uses = Counter(scopes)
    for block, scope in zip(blocks, scopes, strict=True):
        if block.dialect.is_strict and scope not in ("", block.name) and uses[scope] == 1:
            hint = nearest(scope, uses.keys() - {scope}) or "Remove it, and set 'scope' instead."
            cause = f"shares its weights with nobody: no other block uses the weights of '{scope}'"
            mistakes.add(block.error("shared_from", cause, hint))


def _weight_scope(block: Section) -> str:
    """The prefix of the names of the block's weights."""
    if "shared_from" in block.entries:
        return normalized_name(block.entries["shared_from"].text)
    return block.name


def connect_input(layer: Section, input_layers: Entry) -> None:
    """Makes an input layer of a backbone's file read `input_layers` instead of the data."""
    layer.entries["input_layers"] = input_layers
    layer.entries.pop("input_shape", None)
    if layer.type == "input" and not layer.entries.keys() & {"normalization", "standardization"}:
        layer.entries["type"] = Entry("identity", layer.origin)


class _Block:
    """Builds the layers of one use of a block."""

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
        # Data enters through the ports: the block's `input` layers, or else its first layer.
        ports = [layer.name for layer in inner if layer.type == "input"]
        given = list(keys.input_layers)
        if not given and previous:
            given = [Connection(previous)]
        if ports and len(given) > len(ports):
            raise section.error(
                "input_layers", f"the block has only these inputs: {', '.join(ports)}"
            )
        if ports:
            self._sources = {port: [source] for port, source in zip(ports, given, strict=False)}
        else:
            self._sources = {inner[0].name: given}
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
                "recurrent_output", "needs one 'recurrent_output' for each 'recurrent_input'"
            )

    def layers(self) -> Iterator[Section]:
        keys, name = self._keys, self._section.name
        sources, step_outputs = dict(self._sources), []
        sequences = [port for port, _ in keys.input_is_sequence]
        for port in sequences:
            steps = keys.unroll_for or 1
            yield _new_layer(
                self._section,
                f"{name}/{port}_steps",
                sources[port],
                type="split",
                axis=2,
                split_number=steps,
            )
        for port, _ in keys.recurrent_input:
            if port not in sources:
                yield self._zero_state(port)
                sources[port] = [Connection(f"{name}/{port}_start")]
        for step in range(keys.unroll_for or 1):
            sources |= {port: [Connection(f"{name}/{port}_steps", step)] for port in sequences}
            yield from (self._copy_layer(layer, step, sources) for layer in self._inner)
            step_outputs.append(self._scoped(Connection(self._inner[-1].name), step))
            pairs = zip(keys.recurrent_input, keys.recurrent_output, strict=True)
            sources |= {port: [self._scoped(output, step)] for (port, _), output in pairs}
        if keys.as_sequence:
            yield _new_layer(self._section, name, step_outputs, type="concat", axis=2)
        else:
            yield _new_layer(self._section, name, step_outputs[-1:], type="identity")

    def _copy_layer(
        self, layer: Section, step: int, sources: Mapping[str, list[Connection]]
    ) -> Section:
        """Returns the layer for one time step, with its name, inputs and weights in this scope."""
        keys, own = self._keys, self._wiring[layer.name]
        copy = replace(
            layer,
            name=self._scoped(Connection(layer.name), step).layer,
            unnumbered_name=self._unnumbered(layer.unnumbered_name or layer.name),
            entries=dict(layer.entries),
        )
        if given := sources.get(layer.name):
            connect_input(
                copy, Entry(_connections_text(given), self._section.origin_of("input_layers"))
            )
        elif own.input_layers:
            inputs = _connections_text(self._scoped(source, step) for source in own.input_layers)
            copy.entries["input_layers"] = Entry(inputs, layer.origin_of("input_layers"))
        key = "weight_prefix" if "weight_prefix" in layer.entries else "shared_from"
        scope = layer.entries.get(key, Entry(layer.name, layer.origin, is_implied=True))
        if normalized_name(scope.text) not in self._outer:
            scope = scope._replace(text=f"{keys.shared_from or self._section.name}/{scope.text}")
        copy.entries[key] = scope
        if tie := layer.entries.get("tied_to"):
            embedding = self._scoped(Connection(normalized_name(tie.text)), step)
            copy.entries["tied_to"] = tie._replace(text=embedding.layer)
        if keys.unroll_for and layer.type == "zoneout_lstmcell":
            times = {"timestep": step, "max_timestep": keys.unroll_for}
            copy.entries |= {key: Entry(str(number), layer.origin) for key, number in times.items()}
        return copy

    def _scoped(self, source: Connection, step: int) -> Connection:
        """Prefixes the name of one of the block's layers. Any other name is an outer layer's."""
        if source.layer not in self._wiring:
            return source
        suffix = f"/{step}" if self._keys.unroll_for else ""
        return source._replace(layer=f"{self._section.name}/{source.layer}{suffix}")

    def _unnumbered(self, name: str) -> str:
        return f"{self._section.unnumbered_name or self._section.name}/{name}"

    def _zero_state(self, port: str) -> Section:
        """Returns a constant layer of zeros: the initial state of a recurrent input."""
        if not (shapes := self._wiring[port].input_shape):
            hint = (
                f"Give '{port}' an 'input_shape' to start from zeros, or add it to 'input_layers'."
            )
            raise self._section.error("recurrent_input", f"'{port}' has no initial state", hint)
        name = f"{self._section.name}/{port}_start"
        return _new_layer(
            self._section,
            name,
            (),
            type="weight",
            dim=shapes[0],
            weight_initializer="zeros",
            trainable=False,
        )


def _new_layer(block: Section, name: str, inputs: Iterable[Connection], **keys: object) -> Section:
    texts = dict(keys)
    if input_layers := _connections_text(inputs):
        texts["input_layers"] = input_layers
    entries = {key: Entry(str(text), block.origin) for key, text in texts.items()}
    return replace(block, name=name, entries=entries, layers=None)


def _connections_text(connections: Iterable[Connection]) -> str:
    return ",".join(map(str, connections))
