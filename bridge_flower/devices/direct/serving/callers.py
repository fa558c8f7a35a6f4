"""Who may call a peer, and the streams that each has open."""

from collections.abc import Container
from typing import NoReturn

import grpc

from bridge_flower.devices.direct.own_end import OwnEnd
from bridge_flower.devices.direct.protocol.transport import caller
from bridge_flower.devices.notices import Notices
from bridge_flower.devices.trust.identity import WATCHER


class Callers:
    """A node has one stream of each method: a new one ends the one before."""

    def __init__(self, own: OwnEnd, secure: bool) -> None:
        self._secure, self._signed, self._changed = secure, own.signed, own.changed
        self._streams: dict[tuple[str, str], tuple[grpc.ServicerContext, list[str]]] = {}
        self._notices = Notices()

    def admit(
        self,
        context: grpc.ServicerContext,
        method: str,
        allowed: Container[str] | None = None,
        provisional: bool = False,
    ) -> str:
        """Return who is calling. By default, any holder whose certificate is not revoked may.

        With `provisional`, so may one whose key a roster that is newer than ours could name. Such a
        caller goes by that key, so that a thief cannot end the rightful holder's stream.
        """
        names = caller(context, self._secure)
        provisional = provisional and len(names) > 1
        who = names[-1] if provisional else names[0]
        key = who, method
        with self._changed:  # so that a roster cannot arrive between the check and the entry
            revoked = self._signed().roster.objection_to(names)
            objection = "" if provisional else revoked
            if not objection and allowed is not None and names[0] not in allowed:
                objection = "a caller that is not a neighbour in the graph"
            is_watcher = names[0] == WATCHER and not revoked
            if objection or is_watcher:  # several operators may watch at once
                earlier = None
            else:
                earlier, self._streams[key] = self._streams.get(key), (context, names)
                self._changed.notify_all()
        if objection:
            self.refuse(context, objection)
        if earlier:
            earlier[0].cancel()

        def forget() -> None:
            with self._changed:
                if self.stream_of(*key) is context:
                    del self._streams[key]
                self._changed.notify_all()

        if not context.add_callback(forget):
            forget()
        return who

    def objection_to(self, context: grpc.ServicerContext) -> str:
        return self._signed().roster.objection_to(caller(context, self._secure))

    def stream_of(self, who: str, method: str) -> grpc.ServicerContext | None:
        return self._streams.get((who, method), (None,))[0]

    def end_revoked(self) -> None:
        """End the streams that were opened with a certificate that is now revoked."""
        with self._changed:
            objects = self._signed().roster.objection_to
            keys = [key for key, (_, names) in self._streams.items() if objects(names)]
            ended = [self._streams.pop(key)[0] for key in keys]
            self._changed.notify_all()
        for context in ended:
            context.cancel()

    def refuse(self, context: grpc.ServicerContext, what: str) -> NoReturn:
        self._notices.warn(f"Refused {what}.")
        context.abort(grpc.StatusCode.PERMISSION_DENIED, f"it refused {what}")
