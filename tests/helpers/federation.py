"""A Flower federation in this process, whose nodes can be made to misbehave."""

import copy
import io
import pickle
import threading
import uuid
import zipfile
from types import SimpleNamespace

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid


class LocalGrid(Grid):
    """Calls one ClientApp for each node, on copies of each message and context, as Ray does.

    `tamper` maps a partition-id to a function from its reply to the list of replies to deliver.
    """

    def __init__(self, apps, tamper=None, claims=None):
        self.tamper = tamper or {}
        # Ids in another order than the partitions, as a SuperLink's random ones are.
        self.ids = np.random.default_rng(0).permutation(range(100, 100 + len(apps))).tolist()
        self.apps = dict(zip(self.ids, apps, strict=True))
        self.contexts = {
            id: Context(
                1, id, {"partition-id": claim, "num-partitions": len(apps)}, RecordDict(), {}
            )
            for id, claim in zip(self.ids, claims or range(len(apps)), strict=True)
        }
        self.sent, self._replies = [], {}

    def get_node_ids(self):
        return list(self.ids)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(str(uuid.uuid4()))
            message.metadata.__dict__["_message_id"] = ids[-1]
            self.sent.append(message)
            self._replies[ids[-1]] = self._answer(pickle.loads(pickle.dumps(message)))
        return ids

    def pull_messages(self, message_ids):
        return [reply for id in message_ids for reply in self._replies.pop(id, [])]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def _answer(self, message):
        id = message.metadata.dst_node_id
        context = copy.deepcopy(self.contexts[id])
        try:
            reply = pickle.loads(pickle.dumps(self.apps[id](message, context)))
            self.contexts[id] = context
        except Exception as error:
            reply = Message(Error(2, repr(error)), reply_to=message)
        return self.tamper.get(self.ids.index(id), lambda reply: [reply])(reply)

    set_run = run = create_message = None


class ThreadedGrid(LocalGrid):
    """Runs all its nodes at once, as hosts that talk directly need."""

    def __init__(self, apps, real=False, **options):
        super().__init__(apps, **options)
        self.run = SimpleNamespace(
            primary_task_type="flwr-serverapp" if real else "flwr-simulation"
        )

    def _answer(self, message):
        answers = []
        answer = super()._answer
        threading.Thread(target=lambda: answers.extend(answer(message)), daemon=True).start()
        return answers

    def pull_messages(self, message_ids):
        return super().pull_messages([id for id in message_ids if self._replies.get(id)])


def client_app(train, mods=(), metrics=lambda node: {"loss": node / 10, "num-examples": 5}):
    """Return an app whose training is `train({key: array}, partition-id, round)`."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def _(message, context):
        node, round = context.node_config["partition-id"], message.content["config"]["server-round"]
        trained = record(train(arrays(message.content["arrays"]), node, round))
        content = RecordDict({"arrays": trained, "metrics": MetricRecord(metrics(node))})
        return Message(content, reply_to=message)

    @app.evaluate()
    def _(message, context):
        first = next(iter(arrays(message.content["arrays"]).values())).flat[0]
        scores = metrics(context.node_config["partition-id"]) | {"first": float(first)}
        return Message(RecordDict({"metrics": MetricRecord(scores)}), reply_to=message)

    return app


def record(model):
    return ArrayRecord({key: Array(np.asarray(values)) for key, values in model.items()})


def arrays(record):
    return {key: array.numpy() for key, array in record.items()}


def model(value=0.0):
    """Return a model with BatchNorm's counter, whose values all depend on `value`."""
    return {
        "weight": np.float32(value) + np.arange(6, dtype=np.float32).reshape(2, 3),
        "bias": np.float32(value) - np.arange(2, dtype=np.float32),
        "count": np.array(7 + int(value)),
    }


def _npy(header, body=b""):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"fortran_order": False} | header)
    return buffer.getvalue() + body


def _npz():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("weight.npy", Array(model()["weight"]).data)
    return buffer.getvalue()


def _weight(values):
    return lambda content: content["arrays"].update(weight=Array(np.asarray(values)))


def _bytes(data):
    lie = Array("float32", (2, 3), "numpy.ndarray", data)
    return lambda content: content["arrays"].update(weight=lie)


def _metrics(**values):
    return lambda content: content.update(metrics=MetricRecord(values))


def _with_a_lie(spoil):
    def both(content):
        _weight(np.full((2, 3), 1e6, np.float32))(content)
        spoil(content)

    return both


def _reorder(content):
    content["arrays"] = ArrayRecord(dict(reversed(list(content["arrays"].items()))))


UNUSABLE = {
    "wrong size": _weight(np.zeros(7, np.float32)),
    "another shape": _weight(np.zeros((3, 2), np.float32)),
    "strings": _weight(np.full((2, 3), "a")),
    "complex": _weight(np.zeros((2, 3), np.complex64)),
    "float64": _weight(np.full((2, 3), 1e300)),  # too large to cast
    "nan": _weight(np.full((2, 3), np.nan, np.float32)),
    "infinity": _weight(np.full((2, 3), np.inf, np.float32)),
    "missing key": lambda content: content["arrays"].pop("bias"),
    "extra key": lambda content: content["arrays"].update(extra=Array(np.zeros(1, np.float32))),
    "no arrays": lambda content: content["arrays"].clear(),
    "junk bytes": _bytes(bytes(range(152))),
    "no bytes": _bytes(b""),
    "cut short": _bytes(Array(model()["weight"]).data[:-4]),
    "broken zip": _bytes(b"PK\x03\x04" + bytes(40)),
    "an archive": _bytes(_npz()),
    "a petabyte": _bytes(_npy({"descr": "<f4", "shape": (10**15,)}, bytes(24))),
    "a pickle": _bytes(_npy({"descr": "|O", "shape": (2, 3)}, pickle.dumps([1] * 6))),
}
"""Each changes the content of a train reply so that its model must be dropped."""

MISLEADING = {
    "huge": _weight(np.full((2, 3), 3e38, np.float32)),
    "huge counter": lambda content: content["arrays"].update(count=Array(np.array(2**62))),
    "another order": _with_a_lie(_reorder),
    "no metrics": _with_a_lie(lambda content: content.pop("metrics")),
    "two metrics": _with_a_lie(lambda content: content.update(more=MetricRecord({"loss": 1e9}))),
    "huge weight": _with_a_lie(_metrics(**{"loss": 1e30, "num-examples": 10**18})),
    "negative weight": _with_a_lie(_metrics(**{"loss": -1e30, "num-examples": -50})),
    "nan weight": _with_a_lie(_metrics(**{"loss": np.nan, "num-examples": np.nan})),
    "lists": _with_a_lie(_metrics(**{"loss": [1e9, 1e9], "num-examples": [1], "junk": 1})),
}
"""These leave a well-formed model, which screening must outvote."""

BAD_REPLIES = UNUSABLE | MISLEADING


def spoiling(spoil):
    """Return a tamper that applies `spoil` to each reply that holds a model."""

    def tamper(reply):
        if "arrays" in reply.content:
            spoil(reply.content)
        return [reply]

    return tamper


def assert_between(found, low, high):
    assert list(found) == list(low)
    for key, values in found.items():
        assert (values.shape, values.dtype) == (low[key].shape, low[key].dtype), key
        assert np.all((low[key] <= values) & (values <= high[key])), key
