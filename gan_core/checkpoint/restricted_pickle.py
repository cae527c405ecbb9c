"""A restricted unpickler, which imports nothing and calls only the functions of an allowlist.

`pickle.Unpickler` with a `find_class` is not enough for an untrusted file: it sets attributes on
any object, allocates memory in proportion to a memo index, and can be made to hash indefinitely.
"""

import abc
import pickletools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gan_core.errors import InputError, require

MAX_OPERATIONS = 5_000_000

# Python 2 writes INT for an int of over 32 bits, such as the id() keys of an optimizer's state.
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_BYTES = {"BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8"}
_STRINGS = {"BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {*_LITERALS, *_BYTES, *_STRINGS, *_CONSTANTS}
# The number of values that each opcode pops. None means all values since the last mark.
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
_APPENDS = {"APPEND": 1, "APPENDS": None}
_ITEMS = {"SETITEM": 2, "SETITEMS": None}

# The replacement for each "module.name". A global that maps to None may be named, but not called.
AllowedGlobals = Mapping[str, Callable[..., Any] | None]


class Global(NamedTuple):
    """A reference to an allowed "module.name", which is never imported."""

    name: str


class Attributes(dict[str, Any]):
    """A replacement object that stores the attributes of the original as dictionary items."""


class Stateful(abc.ABC):
    """A replacement object that receives the state of the BUILD opcode."""

    @abc.abstractmethod
    def set_state(self, state: Any) -> None: ...


class Instance(Stateful):
    """A replacement object that records its constructor `arguments` and its BUILD `state`."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def set_state(self, state: Any) -> None:
        self.state = state


def create_ordered_dict(pairs: Any = None) -> dict[str | int, Any]:
    """Replace `collections.OrderedDict`, which Python 2 pickles as a call on a list of pairs."""
    if pairs is None:
        return {}
    if type(pairs) is not list:
        raise TypeError("the argument of an OrderedDict is not a list of pairs")
    items = {_check_key(key): value for key, value in pairs}
    pairs.clear()  # Otherwise a pickle could copy one memoized list in quadratic time.
    return items


def read_pickle(file: Any, allowed: AllowedGlobals, persistent_load: Callable[[Any], Any]) -> Any:
    """Return the next pickle of a binary file, in protocol 2 or later, from Python 2 or 3.

    Args:
        file: Positioned at the start of the pickle.
        allowed: The replacement of each global that the pickle may name.
        persistent_load: Returns the object for a persistent id.

    Raises:
        InputError: The pickle uses a global or an opcode that is not allowed.
        ValueError, TypeError, LookupError: It is corrupt.
    """
    machine = _PickleMachine(allowed, persistent_load)
    for count, (operation, argument, _) in enumerate(pickletools.genops(file)):
        require(count < MAX_OPERATIONS, f"its pickle has over {MAX_OPERATIONS:,} operations")
        machine.run_opcode(operation.name, argument)
    (result,) = machine.stack
    return result


class _PickleMachine:
    """The pickle stack machine, for the opcodes that checkpoints use."""

    def __init__(self, allowed: AllowedGlobals, persistent_load: Callable[[Any], Any]) -> None:
        self.allowed, self.persistent_load = allowed, persistent_load
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run_opcode(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _VALUES:
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(self.memo[argument])
        elif name == "MARK":
            self.marks.append(len(stack))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name in _TUPLES:
            stack.append(tuple(self.pop_values(_TUPLES[name])))
        elif name in _APPENDS:
            values = self.pop_values(_APPENDS[name])
            list.extend(stack[-1], values)
        elif name in _ITEMS:
            values = self.pop_values(_ITEMS[name])
            dict.update(stack[-1], zip(map(_check_key, values[::2]), values[1::2], strict=True))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            module_and_name = argument.split(" ") if argument else self.pop_values(2)
            stack.append(self.resolve_global(".".join(module_and_name)))
        elif name in ("REDUCE", "NEWOBJ"):
            stack.append(self.call_global(*self.pop_values(2)))
        elif name == "BUILD":
            self.apply_state(*self.pop_values(1))
        elif name == "BINPERSID":
            stack.append(self.persistent_load(stack.pop()))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise InputError(f"its pickle uses {name}, which no checkpoint needs")

    def pop_values(self, count: int | None) -> list[Any]:
        start = self.marks.pop() if count is None else len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def resolve_global(self, name: str) -> Global:
        require(
            name in self.allowed,
            f"its pickle names {name[:100]!r}, which is not on the allowlist for checkpoints. "
            "Nothing in it was run",
        )
        return Global(name)

    def call_global(self, target: Any, arguments: Any) -> Any:
        function = self.allowed[target.name] if isinstance(target, Global) else None
        if function is None or type(arguments) is not tuple or len(arguments) > 8:
            raise TypeError("a call is not one that a checkpoint makes")
        return function(*arguments)

    def apply_state(self, state: Any) -> None:
        """Apply the BUILD opcode. States of other objects, such as `_metadata`, are dropped."""
        if isinstance(self.stack[-1], Attributes) and type(state) is dict:
            self.stack[-1].update(state)
            state.clear()  # Otherwise one large state could be copied repeatedly.
        elif isinstance(self.stack[-1], Stateful):
            self.stack[-1].set_state(state)


def _check_key(key: Any) -> Any:
    """Return `key` if it is cheap to hash. Tuples can nest, and large integers can collide."""
    if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**60):
        return key
    raise TypeError("a dictionary's key is neither a string nor an integer below 2**60")
