"""Rules on models as users hold them, and on what a faulty peer sends in their place."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import oracles
import pytest
import torch
from flwr.app import Array, ArrayRecord
from hypothesis import given
from hypothesis import strategies as st

from bridge_flower import rules
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.rules import Bulyan, Krum, Median, TrimmedMean

ROWS = np.random.default_rng(0).standard_normal((10, 27)).astype(np.float32)
ROWS[3] = 1e4

RULES = [TrimmedMean(1), Median(), Krum(1), Bulyan(1)]
RULES += [rules.IOS(1), rules.NNA(1), rules.MultiKrum(1), rules.GeometricMedian(1)]
RULES += [rules.ClippedGossip(1), rules.CSPlus(1), rules.CenteredClipping(1)]
RULES += [rules.NNM(TrimmedMean(1)), rules.Bucketing(TrimmedMean(1))]
RULES += [rules.ARC(TrimmedMean(1)), rules.CAF(1), rules.MeanAroundMedian(1)]
# Robust reads the arrays' shapes, so it has tests of its own

every_rule = pytest.mark.parametrize("rule", RULES, ids=repr)


def layers(row):
    return {"weight": row[:24].reshape(4, 6), "bias": row[24:26], "scale": row[26:].reshape(())}


def state_dict(row):
    return OrderedDict((key, torch.tensor(layer)) for key, layer in layers(row).items())


def record(row):
    return ArrayRecord({key: Array(layer) for key, layer in layers(row).items()})


CONTAINERS = {
    "array": lambda row: row.reshape(3, 9),
    "tensor": lambda row: torch.tensor(row.reshape(3, 9)),
    "parameter": lambda row: torch.tensor(row, requires_grad=True),
    "dict": layers,
    "list": lambda row: list(layers(row).values()),
    "tuple": lambda row: tuple(layers(row).values()),
    "state_dict": state_dict,
    "record": record,
}


def entries(model):
    if hasattr(model, "items"):
        return dict(model.items())
    return dict(enumerate(model if isinstance(model, list | tuple) else [model]))


def form(model):
    return type(model), [(k, type(e), e.shape, e.dtype) for k, e in entries(model).items()]


def flat(model):
    def values(entry):
        if isinstance(entry, torch.Tensor):
            return entry.detach().double().numpy()
        return entry.numpy() if isinstance(entry, Array) else entry

    return np.concatenate([values(entry).ravel() for entry in entries(model).values()])


def assert_close(model, expected):
    np.testing.assert_allclose(flat(model), expected, atol=1e-6)


@every_rule
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_is_screened_as_one_vector_and_keeps_its_form(rule, container):
    models = [CONTAINERS[container](row.copy()) for row in ROWS]
    screened, aggregated = rule(models[0], models[1:]), rule.aggregate(models)
    assert form(screened) == form(aggregated) == form(models[0])
    assert_close(screened, oracles.screen(rule, ROWS[0], ROWS[1:]))
    assert_close(aggregated, oracles.aggregate(rule, ROWS))
    np.testing.assert_array_equal([flat(model) for model in models], ROWS)


def check_robust_agrees_with_plain_arrays(models):
    def plain(model):
        return [flat([e]).astype(np.float32).reshape(e.shape) for e in entries(model).values()]

    rule, plains = rules.Robust(1), list(map(plain, models))
    screened, aggregated = rule(models[0], models[1:]), rule.aggregate(models)
    assert form(screened) == form(aggregated) == form(models[0])
    np.testing.assert_allclose(flat(screened), flat(rule(plains[0], plains[1:])), atol=1e-5)
    np.testing.assert_allclose(flat(aggregated), flat(rule.aggregate(plains)), atol=1e-5)
    assert abs(flat(screened)).max() < 3 > abs(flat(aggregated)).max()  # one row is at 10,000
    np.testing.assert_array_equal([flat(model) for model in models], ROWS)


@pytest.mark.parametrize("container", CONTAINERS)
def test_robust_screens_every_container_alike_and_keeps_its_form(container):
    check_robust_agrees_with_plain_arrays([CONTAINERS[container](row.copy()) for row in ROWS])


@every_rule
@pytest.mark.parametrize("stack", [np.array, torch.tensor, iter])
def test_neighbours_may_be_stacked_or_an_iterator(rule, stack):
    assert_close(rule(ROWS[0], stack(ROWS[1:])), oracles.screen(rule, ROWS[0], ROWS[1:]))


def test_krum_picks_one_whole_model_and_not_the_best_of_each_layer():
    # Alone, the first layer would pick the first model and the second layer the second.
    pairs = [(0, 9), (9, 0), (1, 1), (50, 50)]
    own, *neighbours = ([np.array([x], float) for x in pair] for pair in [(0, 0), *pairs])
    assert_close(Krum(1)(own, neighbours), [1, 1])


@pytest.mark.parametrize("rule", RULES[:4], ids=repr)
@pytest.mark.parametrize(
    "narrow",
    [
        lambda x: x.astype(np.float16),
        lambda x: torch.tensor(x).half(),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: ArrayRecord([x.astype(np.float16)]),
    ],
    ids=["float16", "half", "bfloat16", "record"],
)
def test_half_precision_is_screened_in_float32(rule, narrow):
    # In float16, sums and squares of these would overflow.
    models = [narrow(row) for row in 40_000 + 3000 * ROWS.clip(-5, 5)]
    rows = np.array([flat(model) for model in models])
    result = rule(models[0], models[1:])
    assert form(result) == form(models[0])
    expected = narrow(oracles.screen(rule, rows[0], rows[1:]).astype(np.float32))
    np.testing.assert_array_equal(flat(result), flat(expected))


def unaligned(row):
    return np.frombuffer(b"\0" + row.tobytes(), row.dtype, offset=1)


every_layout = pytest.mark.parametrize(
    "lay_out",
    [
        lambda row: np.repeat(row, 2)[::2],
        lambda row: row[::-1].copy()[::-1],
        lambda row: np.asfortranarray(row.reshape(3, 9)),
        lambda row: row.astype(">f4"),
        lambda row: torch.tensor(row.reshape(3, 9).T.copy()).T,
        lambda row: ArrayRecord([np.asfortranarray(row.reshape(3, 9))]),
        lambda row: [row[:9].astype(np.float64), row[:0], row[9:]],
        unaligned,
    ],
    ids=["strided", "reversed", "fortran", "big-endian", "transposed", "npy", "mixed", "unaligned"],
)


@every_layout
def test_memory_layout_changes_nothing_for_robust(lay_out):
    check_robust_agrees_with_plain_arrays(list(map(lay_out, ROWS)))


@every_rule
@every_layout
def test_memory_layout_changes_nothing(rule, lay_out):
    own, *neighbours = map(lay_out, ROWS)
    result = rule(own, neighbours)
    assert form(result) == form(own)
    assert_close(result, oracles.screen(rule, ROWS[0], ROWS[1:]))


@pytest.mark.parametrize("scalar", [np.float32, np.array, torch.tensor])
def test_a_model_may_be_one_number(scalar):
    own, *neighbours = map(scalar, [0.0, 1.0, 4.0, 99.0])
    result = TrimmedMean(1)(own, neighbours)
    assert form(result) == form(own)
    assert result == 2


def with_buffers(row, steps):
    return state_dict(row) | {"steps": torch.tensor(steps), "odd": torch.tensor([steps % 2 == 1])}


@every_rule
def test_a_node_keeps_a_copy_of_its_own_buffers(rule):
    own, *neighbours = (with_buffers(row, 7 if i == 0 else 10**9 * i) for i, row in enumerate(ROWS))
    result = rule(own, neighbours)
    assert form(result) == form(own)
    assert_close(result, [*oracles.screen(rule, ROWS[0], ROWS[1:]), 7, True])
    result["steps"] += 1
    assert own["steps"] == 7


@every_rule
def test_a_server_takes_the_exact_median_of_buffers(rule):
    big = 2**60  # float64 cannot tell its neighbours apart
    steps = [0, 2 * big, big + 1, big + 3, big + 5, big + 7, big + 9]
    result = rule.aggregate([with_buffers(row, n) for row, n in zip(ROWS, steps, strict=False)])
    assert (result["steps"].item(), result["odd"].item()) == (big + 5, True)


@every_rule
def test_a_model_of_buffers_alone_is_kept(rule):
    own, *neighbours = np.arange(20).reshape(10, 2)
    np.testing.assert_array_equal(rule(own, neighbours), [0, 1])


def test_a_screened_state_dict_loads_into_its_module():
    modules = [torch.nn.BatchNorm1d(2) for _ in range(4)]
    for module, value in zip(modules, [0, 1, 4, 99], strict=True):
        torch.nn.init.constant_(module.weight, value)
    own, *neighbours = (module.state_dict() for module in modules)
    modules[0].load_state_dict(TrimmedMean(1)(own, neighbours))
    assert modules[0].weight.tolist() == [2, 2]


def test_layers_are_matched_by_key_and_not_by_position():
    own, *neighbours = map(layers, ROWS)
    result = Median()(own, [dict(reversed(model.items())) for model in neighbours])
    assert form(result) == form(own)
    assert_close(result, np.median(ROWS, axis=0))


def npy(header, body=bytes(8)):
    text = header if isinstance(header, bytes) else repr(header).encode()
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + body


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


HEADER = {"descr": "<f4", "fortran_order": False, "shape": (2,)}
BAD_NPY = {
    "empty": b"",
    "junk": bytes(range(256)),
    "magic alone": b"\x93NUMPY\x01\x00",
    "truncated": npy(HEADER, bytes(7)),
    "trailing bytes": npy(HEADER, bytes(9)),
    "terabytes claimed": npy(HEADER | {"shape": (2**40,)}),
    "negative shape": npy(HEADER | {"shape": (-1, -2)}),
    "empty but vast": npy(HEADER | {"shape": (0, 2**70)}, b""),
    "too many axes": npy(HEADER | {"shape": (2,) + (1,) * 99}),
    "records": npy(HEADER | {"descr": [("a", "<f4")]}),
    "text": npy(HEADER | {"descr": "<U1"}),
    "pickled objects": npy(HEADER | {"descr": "|O"}, pickle.dumps(Trap())),
    "bare pickle": pickle.dumps(Trap()),
    "code for a header": npy(b"open('unpickled', 'w')"),
    "nested header": npy(b"(" * 900),
    "long header": npy(repr(HEADER).encode() + b" " * 5000),
}
GOOD = layers(ROWS[0])
MALFORMED = {
    "none": None,
    "text": "weights",
    "bytes": b"\0" * 108,
    "numbers": [1.0, 2.0, 3.0],
    "flat": ROWS[0],
    "no layers": {},
    "missing layer": {"weight": GOOD["weight"]},
    "extra layer": GOOD | {"extra": GOOD["bias"]},
    "shape": GOOD | {"weight": GOOD["weight"].T},
    "broadcastable": GOOD | {"bias": GOOD["bias"][:1]},
    "nested": GOOD | {"bias": {"bias": GOOD["bias"]}},
    "nan": GOOD | {"scale": np.array(np.nan, np.float32)},
    "sparse": GOOD | {"bias": torch.ones(2).to_sparse()},
    "meta": GOOD | {"bias": torch.ones(2, device="meta")},
    "misdeclared": GOOD | {"bias": Array("float32", (2,), "numpy.ndarray", saved(np.ones(3)))},
    **{t: GOOD | {"bias": np.ones(2, t)} for t in ["float64", "int32", "complex64", "object"]},
    **{
        f"npy {name}": GOOD | {"bias": Array("float32", (2,), "numpy.ndarray", data)}
        for name, data in BAD_NPY.items()
    },
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_model_is_dropped_and_logged(name, caplog):
    own, *neighbours = map(record, ROWS)
    rule, bad = TrimmedMean(1), MALFORMED[name]
    assert_close(rule(own, [bad, *neighbours]), oracles.screen(rule, ROWS[0], ROWS[1:]))
    assert caplog.text.count("Dropped vector") == 1
    # At a server it comes first, where it might be taken for the pattern.
    result = rule.aggregate([bad, own, *neighbours])
    assert_close(result, oracles.aggregate(rule, ROWS))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (state_dict, layers),
        (record, lambda row: record(row.astype(">f4"))),  # which torch would refuse to load
        (layers, lambda row: dict(reversed(layers(row).items()))),
    ],
    ids=["kind", "byte order", "key order"],
)
def test_the_first_model_does_not_decide_the_form_of_a_servers_result(usual, odd):
    models = [usual(row) for row in ROWS]
    assert form(TrimmedMean(1).aggregate([odd(ROWS[0]), *models])) == form(models[0])


@pytest.mark.parametrize("own", [None, [1.0, 2.0], {"w": "text"}, np.ones(2, complex)])
def test_a_malformed_own_model_is_the_callers_error(own):
    with pytest.raises(TypeError, match="own must be an array"):
        Median()(own, ROWS)


@pytest.mark.parametrize("name", BAD_NPY)
def test_bad_npy_bytes_are_refused(name):
    with pytest.raises(MalformedError):
        view_npy(BAD_NPY[name])


def test_the_header_that_the_bad_ones_depart_from_is_good():
    assert view_npy(npy(HEADER)).tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore")  # NumPy warns of some odd headers
@given(st.dictionaries(st.integers(0, 70), st.integers(0, 255), min_size=1, max_size=3))
def test_damaged_npy_bytes_are_refused_or_read_as_numpy_reads_them(damage):
    data = bytes(damage.get(i, byte) for i, byte in enumerate(saved(ROWS[:2])))
    try:
        view = view_npy(data)
    except MalformedError:
        return
    np.testing.assert_array_equal(view, np.load(io.BytesIO(data)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tied_weights_stay_tied_though_an_attacker_sends_them_apart(dtype):
    def tied(value):
        weight = torch.full((3,), value, dtype=dtype)
        return {"embedding": weight, "head": weight.detach()}

    malicious = {"embedding": tied(-99)["head"], "head": tied(99)["head"]}
    neighbours = [tied(1), tied(2), tied(3), malicious]
    for result in TrimmedMean(1)(tied(0), neighbours), TrimmedMean(1).aggregate(neighbours):
        assert result["head"] is result["embedding"]
        assert 1 <= result["head"][0] <= 2
