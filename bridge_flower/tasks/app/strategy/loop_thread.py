"""An app's own training loop in a thread, which waits at each step of its strategy."""

import inspect
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from flwr.common import Code, Status

from bridge_flower.common import ConfigError


class Call(NamedTuple):
    name: str
    args: list[Any]


class _Abandoned(BaseException):
    """Leaves the loop, so that what it does after training is not done."""


class LoopThread:
    """It and its caller take turns, so they never run at once."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._calls: SimpleQueue[Call | BaseException | None] = SimpleQueue()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self.fault: ConfigError | None = None
        """It is kept, since the loop may take it for a client's failure and go on."""

    def start(self, loop: Callable[[], Any]) -> Call | None:
        def run() -> None:
            try:
                loop()
                self._calls.put(None)
            except BaseException as error:
                self._calls.put(error)

        self._thread = threading.Thread(target=run, name=self.name, daemon=True)
        self._thread.start()
        return self._next()

    def answer(self, value: Any) -> Call | None:
        """Let it go on to its next call, or to its end."""
        self._answers.put(value)
        return self._next()

    def abandon(self, wait: bool = False) -> None:
        self._answers.put(_Abandoned)
        if wait and self._thread:
            self._thread.join()

    def stand_in(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what the loop calls in the place of a function."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is not self._thread:  # the loop has passed it on
                return function(*args, **kwargs)
            bound = inspect.signature(function).bind(*args, **kwargs)
            self._calls.put(Call(name, [*bound.args, *bound.kwargs.values()]))
            if (answer := self._answers.get()) is _Abandoned:
                self._answers.put(answer)  # for any call that it makes as it ends
                raise _Abandoned
            return answer

        return call

    def refuse(self, deed: str) -> NoReturn:
        self.fault = ConfigError(
            f"{self.name} {deed}, which cannot be simulated. Do that in the strategy's methods "
            "that configure and aggregate a round."
        )
        raise self.fault

    def _next(self) -> Call | None:
        call = self._calls.get()
        if self.fault:
            raise self.fault
        if isinstance(call, BaseException):
            raise call
        return call


class Sealed:
    """Stands for a message, a client or a reply, which the loop may count and pass on.

    The run itself delivers them. What the loop did with one would escape attack and screening.
    """

    status = Status(Code.OK, "")

    def __init__(self, thread: LoopThread) -> None:
        vars(self)["_thread"] = thread

    def has_error(self) -> bool:
        return False

    def has_content(self) -> bool:
        return True

    def fit(self, ins: object, *_: Any, **__: Any) -> "Sealed":
        if ins is not self:
            self._thread.refuse("writes a client's instructions itself")
        return self

    evaluate = fit

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._thread.refuse(f"reads the {name} of a client's message or reply")

    def __setattr__(self, name: str, value: object) -> None:
        self._thread.refuse(f"changes the {name} of a client's message or reply")
