"""Reads a pickle as a description of objects, and builds none of them: nothing that it names is imported or called.

`pickle.Unpickler` with its own `find_class` is not enough: a few bytes make it allocate gigabytes for its memo, or
overflow the C stack by hashing a deep tuple.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO

MAX_INSTRUCTIONS = 1_000_000  # a tensor takes about 35
MAX_NESTING = 100
MAX_KEY_LENGTH = 256  # items under longer keys are dropped

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


class PickleError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function, such as `torch.HalfStorage`."""

    text: str


@dataclass(eq=False, repr=False, slots=True)
class Object:
    """What calling `maker` would give. A dict of any class is one too; only its items with text for keys are kept."""

    maker: str
    arguments: Any = ()
    items: dict[str, Any] = field(default_factory=dict)
    state: Any = None


@dataclass(eq=False, repr=False, slots=True)
class Reference:
    """A reference to something that is kept outside the pickle."""

    identity: Any


def read_pickle(data: bytes | BinaryIO, references: list[Reference] | None = None) -> Any:
    """Numbers, text, bytes, tuples, lists (for sets too) and the classes above. They may form cycles.

    A stream, which must be in memory, is left at the pickle's end. Every Reference is also added to `references`.
    """
    machine = _Machine([] if references is None else references)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count == MAX_INSTRUCTIONS:
                raise PickleError(f"is longer than the limit of {MAX_INSTRUCTIONS:,} instructions")
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, OverflowError) as error:
        raise PickleError("makes no sense") from error


class _Machine:
    def __init__(self, references: list[Reference]) -> None:
        self._references = references
        self.stack: list[Any] = []  # since the last mark
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                if (index := len(self._memo) if argument is None else argument) >> 32:
                    raise ValueError(opcode)  # such numbers can be chosen to share one hash
                self._memo[index] = self.stack[-1]
            case "MARK":
                if len(self._outer) == MAX_NESTING:
                    raise PickleError(f"is nested deeper than the limit of {MAX_NESTING}")
                self._outer.append(self.stack)
                self.stack = []
            case "SETITEM" | "SETITEMS":
                flat = self._take(2) if opcode == "SETITEM" else self._take_marked()
                self._top_object().items.update(_items(flat))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._take(1) if opcode == "APPEND" else self._take_marked()
                if isinstance(target := self.stack[-1], list):
                    target.extend(values)
            case "BUILD":
                state = self.stack.pop()
                self._top_object().state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._take_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = argument if opcode in _LITERALS else self._value(opcode, argument)
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._take_marked())
            case "EMPTY_TUPLE":
                return ()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(opcode[-1])))
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, arguments, *_ = self._take(3 if opcode == "NEWOBJ_EX" else 2)
                return Object(maker.text if isinstance(maker, Name) else "", arguments)
            case "BINPERSID":
                self._references.append(Reference(self.stack.pop()))
                return self._references[-1]
            case "GLOBAL":
                return Name(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Name(".".join(part[:200] if isinstance(part, str) else "" for part in self._take(2)))
            case "EMPTY_DICT" | "DICT":
                return Object("builtins.dict", items=_items(self._take_marked() if opcode == "DICT" else []))
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._take_marked()
        raise PickleError(f"has an instruction that PyTorch never writes ({opcode})")

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _take_marked(self) -> list[Any]:
        taken, self.stack = self.stack, self._outer.pop()
        return taken

    def _top_object(self) -> Object:
        if not isinstance(top := self.stack[-1], Object):
            raise ValueError("not an object")
        return top


def _items(flat: list[Any]) -> dict[str, Any]:
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return {key: value for key, value in pairs if isinstance(key, str) and len(key) <= MAX_KEY_LENGTH}
