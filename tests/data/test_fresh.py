"""A peer's reading of files that change."""

import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from arriving import HEADER, PATHS, append, lines, numbers_in, sides, source, write
from wards import schema

from bridge_flower import ConfigError
from bridge_flower.data.files.aligned import read_aligned
from bridge_flower.data.fresh.holdout import NAME, Holdout
from bridge_flower.data.fresh.spare import Spare, read_spare, write_spare
from bridge_flower.data.schema import load_schema
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.data import source_of


def as_released(reader):
    return read_aligned(reader.path, reader.how, reader.schema)


def saved(path, text, ago, encoding="utf-8"):
    Path(path).write_text(text, encoding)
    os.utime(path, (time.time() - ago,) * 2)


@pytest.mark.parametrize("path", PATHS)
def test_no_test_sample_is_ever_trained_on_however_the_files_change(path):
    write(path, range(60))
    first = source(path).read(None)
    assert first.data.train.digest() == as_released(source(path)).train.digest()
    first.holdout.write(Path())
    trained, tested = sides(first.data)
    shuffled = np.random.default_rng(0).permutation(130).tolist()
    for numbers, window in [
        (range(130), 0),
        (shuffled, 0),
        ([*shuffled[:70], *shuffled[:70]], 0),
        (range(130), 55),
        (shuffled, 75),
        (range(100, 200), 0),
    ]:
        write(path, numbers)
        found = source(path, window).read(Holdout.read(Path()))
        train, test = sides(found.data)
        assert train | test == set(list(numbers)[-window:])
        assert any("Only the latest" in note for note in found.notes) == bool(window)
        trained, tested = trained | train, tested | test
    assert not trained & tested
    assert 0.15 < len(tested) / 200 < 0.27


def test_a_row_keeps_its_side_with_another_label_spelling_or_order_of_columns():
    write("d.csv", range(100))
    first = source("d.csv").read(None)
    cells = (line.split(",") for line in reversed(lines(range(100)).splitlines()))
    text = "".join(f"home;{ward.upper()};{size.replace('.', ',')}0\r\n" for size, ward, _ in cells)
    Path("d.csv").write_text("Y;Ward;Size\r\n" + text, "utf-16", newline="")
    assert sides(source("d.csv").read(first.holdout).data) == sides(first.data)


def test_copies_go_to_one_side_but_a_released_peer_keeps_its_split():
    write("d.csv", [*range(50), *range(50)])
    saved("d.csv", Path("d.csv").read_text().rstrip(), ago=5)
    train, test = sides(source("d.csv").read(None).data)
    assert not train & test
    kept, released = source("d.csv").read(None, exact=True), as_released(source("d.csv"))
    for found in (kept, source("d.csv").read(kept.holdout)):
        assert numbers_in(found.data.train) == numbers_in(released.train)
        assert numbers_in(found.data.test) == numbers_in(released.test)


def test_a_released_peer_keeps_its_split_under_a_window():
    write("d.csv", range(300))
    _, test = sides(source("d.csv", 77).read(None, exact=True).data)
    assert test == sides(as_released(source("d.csv")))[1] & set(range(223, 300))


def test_a_table_with_few_values_is_trained_on_all_of_them():
    write("d.csv", list(range(6)) * 40)
    first = source("d.csv").read(None)
    assert sides(source("d.csv", 100).read(first.holdout).data) == (set(range(6)),) * 2


@pytest.mark.parametrize(("copies", "exact"), [(10, False), (2, True)])
def test_a_row_with_copies_on_both_sides_keeps_its_own_side(copies, exact):
    rows = lines(list(range(0, 60, 2)) * (copies - 1)).splitlines(keepends=True)
    rows += lines(range(0, 60, 2)).replace("home", "stay").splitlines(keepends=True)
    Path("d.csv").write_text(HEADER + "".join(rows))
    first = source("d.csv").read(None, exact)
    only_tested = counted(first.data.test).keys() - counted(first.data.train).keys()
    assert {number for number, _ in only_tested} & sides(first.data)[0]
    Path("d.csv").write_text(HEADER + "".join(np.random.default_rng(0).permutation(rows)))
    assert counted(source("d.csv").read(first.holdout).data.train) == counted(first.data.train)
    assert not only_tested & counted(source("d.csv", 45).read(first.holdout).data.train).keys()


def counted(samples):
    return Counter(zip(numbers_in(samples), samples.labels.ravel().tolist(), strict=True))


@pytest.mark.parametrize("is_regression", [False, True])
def test_a_later_kind_of_row_is_learnt_once_it_is_common(is_regression):
    def read(numbers, holdout):
        labels = np.arange(len(numbers)) + 0.25 if is_regression else np.array(numbers) % 2
        text = "".join(f"{n}.5,{y}\n" for n, y in zip(numbers, labels, strict=True))
        Path("d.csv").write_text("size,y\n" + text)
        return source("d.csv").read(holdout)

    numbers = [*range(30), *range(30, 60), *range(30, 60)]
    rare = read(numbers, read(numbers[:30], None).holdout)
    tested = sides(rare.data)[1]
    assert min(tested) < 30 < max(tested)
    assert not tested & sides(rare.data)[0]
    common = read(numbers + list(range(60)) * 100, rare.holdout)
    assert sides(common.data) == (set(range(60)), tested if is_regression else set(range(60)))
    assert counted(rare.data.test) <= counted(common.data.test)
    assert 65 < min(Counter(numbers_in(common.data.train)).values()) < 85  # of about 100


@pytest.mark.parametrize("first", [2, 20])
def test_relabelling_moves_no_row_that_has_copies_on_both_sides(first):
    def read(holdout):
        text = "".join(f"{at % 5}.5,{y}\n" for at, y in enumerate(labels))
        Path("d.csv").write_text("size,y\n" + text)
        (found := source("d.csv").read(holdout)).holdout.write(Path())
        return found.data, Holdout.read(Path())

    labels = ["a", "b"] * 5 * first
    holdout = read(None)[1]
    labels = ["a", "b"] * 100
    data, holdout = read(holdout)
    order = numbers_in(data.train)
    for at in range(0, 200, 13):
        labels[at] = "ab"[labels[at] == "a"]
        labels.append("a")
        data, holdout = read(holdout)
        assert numbers_in(data.train)[: len(order)] == order
        order = numbers_in(data.train)
    for size in range(5):
        labels[size::5] = sorted(labels[size::5])
    assert counted(read(holdout)[0].train) == counted(data.train)  # a sort moves none either


def test_the_spare_copy_follows_the_schema_and_the_test_file_or_is_not_used():
    Path("d").mkdir()
    write("d/train.csv", range(60))
    reader, copy = source("d"), Spare(path := Path("spare"), "run")
    found = reader.read(None)
    write_spare(copy, reader, found)
    assert path.stat().st_mode & 0o077 == 0
    schema("--grow", "schema.json", "--value", "ward=north", "--class", "moved", out="grown.json")
    for each in (reader, replace(reader, schema=load_schema("grown.json"))):
        spare, read = read_spare(copy, each, found.holdout).data, each.read(found.holdout).data
        for form in (lambda d: (d.train.digest(), d.test.digest()), lambda d: d.legend):
            assert form(spare) == form(read)
        np.testing.assert_equal(dict(spare.scaling), dict(read.scaling))
    write("d/test.csv", range(30))
    later = reader.read(found.holdout)
    assert sides(read_spare(copy, reader, later.holdout).data)[0] == sides(later.data)[0]
    assert not read_spare(copy, replace(reader, path=Path("other")), found.holdout)
    assert not read_spare(Spare(path, "another run"), reader, found.holdout)
    whole = path.read_bytes()
    at = whole.index(found.data.train.inputs.tobytes())
    for damaged in (b"", whole[:-50], whole[:at] + b"!" + whole[at + 1 :]):
        path.write_bytes(damaged)
        assert not read_spare(copy, reader, found.holdout)


def test_a_test_files_samples_are_never_trained_on_and_nor_are_those_held_out_before_it():
    Path("d").mkdir()
    write("d/train.csv", range(100))
    found = source("d").read(None)
    tested = sides(found.data)[1]
    for test in (range(100, 120), range(120, 140), ()):
        write("d/train.csv", range(100 if 100 in test else 140))
        write("d/test.csv", test)
        found, tested = source("d").read(found.holdout), tested | set(test)
        assert not sides(found.data)[0] & tested


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_file_cut_at_any_byte_gives_only_its_whole_rows(encoding):
    head = "ward,y,size\n" + "".join(f"süd,{n % 2 + 1},{n}1.5\n" for n in range(1, 12))
    Path("d.csv").write_text(head, encoding)
    first, whole = source("d.csv").read(None), (head + "süd,2,777.25\n").encode(encoding)
    for size in range(len(head.encode(encoding)), len(whole) + 1):
        Path("d.csv").write_bytes(whole[:size])
        found = source("d.csv").read(first.holdout)
        assert len(found.marks) == 11 + (size == len(whole))
        assert set(first.marks) <= set(found.marks)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_finished_file_needs_no_last_line_end(encoding):
    holdout = None
    for numbers, ago in [(range(30), 5), (range(30), 0), (range(40), 70), (range(50, 90), 70)]:
        saved("d.csv", HEADER + lines(numbers).replace("east", "süd").rstrip(), ago, encoding)
        found, whole = source("d.csv").read(holdout), as_released(source("d.csv"))
        assert (set.union(*sides(found.data)), found.notes) == (set(numbers), [])
        assert holdout or found.data.train.digest() == whole.train.digest()
        found.holdout.write(Path())
        holdout = Holdout.read(Path())


SIZES_LAST = "y,size\n" + "".join(f"{'ab'[n % 2]},{n}.5\n" for n in range(30))


def test_a_first_reading_leaves_out_a_line_whose_writer_is_not_done(monkeypatch):
    saved("d.csv", SIZES_LAST, ago=5)
    reader, cut = source("d.csv"), f"{SIZES_LAST}a,3.1"
    saved("d.csv", cut.rjust(4096, "\n"), ago=1e6)  # as a buffer leaves it
    assert len(reader.read(None).marks) == 30
    saved("d.csv", cut, ago=1e6)
    with Path("d.csv").open("a"):
        found = reader.read(None)
    assert (len(found.marks), found.waits) == (30, True)
    assert "may be half written" in found.notes[0]
    with Path("d.csv").open():
        assert len(reader.read(found.holdout).marks) == 31
    saved("d.csv", cut, ago=-5)
    monkeypatch.setattr("bridge_flower.data.fresh.endings.FIRST_STILL_SECONDS", 1e4)
    monkeypatch.setattr(time, "sleep", lambda _: append("d.csv", "4"))
    assert len(reader.read(None).marks) == 30


@pytest.mark.parametrize(
    "steps",
    [
        [("", 5, []), ("a,31", 50_000, []), ("a,314", 50_000, []), ("a,314", 1e5, [314])],
        [("a,31", 5, [31]), ("a,314\nb,2", 50_000, [314]), ("a,314\nb,27\n", 0, [314, 27])],
        [("a,31", 5, [31]), ("a,31\nb,2", 5, [31]), ("a,31\nb,27", 70, [31, 27])],
    ],
    ids=["a log", "a line that goes on", "a file that is saved again"],
)
def test_a_later_line_waits_for_as_long_as_its_writer_may_pause(steps):
    holdout = None
    for end, ago, counted in steps:
        saved("d.csv", SIZES_LAST + end, ago)
        found = source("d.csv").read(holdout)
        sizes = np.r_[found.data.train.inputs[:, 0], found.data.test.inputs[:, 0]]
        assert set(sizes[sizes % 1 == 0]) == set(counted)
        holdout = found.holdout


@pytest.mark.parametrize("path", ["d.parquet", "d.xlsx", "d.npz", "images"])
def test_half_of_any_other_file_is_refused(path):
    write(path, range(30))
    reader = source(path, 20)
    file = min(Path(path).glob("*/*"), default=Path(path))
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    with pytest.raises(ConfigError, match=f"Cannot read.*{file}"):
        reader.read(None)


def test_of_a_long_table_only_the_top_and_the_end_are_read(monkeypatch):
    def quoted(numbers):
        return lines(numbers).replace("\n", ',"a note\n1.5,east,home,""x"""\n')

    monkeypatch.setattr("bridge_flower.data.fresh.window._BLOCK", 4096)
    top = "Ward report\n" + HEADER.replace("\n", ",note\n")
    Path("d.csv").write_text(top + quoted(range(60)))
    reader = source("d.csv", 1000, "ignore=note")
    with Path("d.csv").open("ab") as file:
        file.truncate(2**33)  # a hole, which takes no room
    append("d.csv", "\n" + lines(range(2000)).replace("\n", ",\n"))
    assert set.union(*sides(reader.read(None).data)) == set(range(1000, 2000))
    for count in range(2000, 2008):  # the end begins in or between quotes
        Path("d.csv").write_text(top + quoted(range(count)))
        found = set.union(*sides(replace(reader, window=200).read(None).data))
        assert found == set(range(count - 200, count))
    append("d.csv", "tall,east,home,\n1,east,home,\n")
    with pytest.raises(ConfigError, match="line 2 from the end: 'tall'"):
        replace(reader, window=200).read(None)


def test_the_default_window_holds_all_of_the_first_reading(monkeypatch):
    monkeypatch.setattr("bridge_flower.data.fresh.source.LEAST_WINDOW", 50)
    write("d.csv", range(80))
    first = source("d.csv").read(None)
    write("d.csv", range(100))
    later = source("d.csv").read(first.holdout)
    assert (len(first.marks), first.notes) == (80, [])
    assert set.union(*sides(later.data)) == set(range(20, 100))
    assert "Only the latest 80 samples" in later.notes[0]


def test_what_the_schema_lacks_is_named_and_a_new_file_may_be_empty():
    write("tables", range(50))
    first = source("tables").read(None)
    Path("tables/new.csv").write_text(HEADER)
    assert "new.csv has no rows" in source("tables").read(first.holdout).notes[0]
    append("tables/new.csv", "70,north,home\n")
    assert "'north' in column 'ward' is not in" in source("tables").read(first.holdout).lacking
    append("tables/new.csv", "71,east,moved\n")
    found = source("tables").read(first.holdout)
    assert "lacks: 'moved'. Until it has them, 1 samples are left out" in found.lacking
    assert "'north' in column 'ward'" in found.lacking  # or the operator would have to grow twice
    assert len(found.marks) == 51


@pytest.mark.parametrize("path", ["tables", "arrays"])
def test_a_link_to_a_file_of_the_same_folder_does_not_double_its_rows(path):
    """Under `epsilon`, a sample that is there twice would have half its privacy."""
    write(path, range(50))
    reader, newest = source(path), min(Path(path).iterdir())
    first = reader.read(None)
    newest.with_stem("current").symlink_to(newest.name)
    assert reader.read(first.holdout).marks.tolist() == first.marks.tolist()


def test_arrays_keep_their_scaling_and_their_rows_together():
    np.savez("d.npz", x=np.eye(4, dtype=np.uint8), y=[0, 1, 0, 1])
    reader = source_of(make_config({}), "d.npz", 3)
    first = reader.read(None)
    assert first.data.test is first.data.train
    np.savez("d.npz", x=np.eye(4), y=[0, 1, 0, 1])
    with pytest.raises(ConfigError, match="has learnt from uint8"):
        reader.read(first.holdout)
    np.savez("d.npz", x=np.eye(6, 4, dtype=np.uint8), y=[0, 1, 0, 1, 0])
    with pytest.raises(ConfigError, match="x has 6 rows, and y has 5"):
        reader.read(first.holdout)


def test_a_damaged_split_is_refused():
    write("d.csv", range(50))
    source("d.csv").read(None).holdout.write(Path())
    data = Path(NAME).read_bytes()
    for damaged in (data[:100], data[:-1] + bytes([data[-1] ^ 1])):
        Path(NAME).write_bytes(damaged)
        with pytest.raises(ConfigError, match="is damaged"):
            Holdout.read(Path())


def test_a_row_keeps_its_side_once_the_schema_has_its_value_and_its_class():
    write("d.csv", range(50))
    reader = source("d.csv")
    holdout = reader.read(None).holdout
    append("d.csv", lines(range(50, 150)).replace("west", "north") + "150,east,moved\n")
    before = reader.read(holdout)
    schema("--grow", "schema.json", "--value", "ward=north", "--class", "moved", out="grown.json")
    after = replace(reader, schema=load_schema("grown.json")).read(holdout)
    assert (bool(before.lacking), after.lacking, after.data.shape) == (True, "", (4,))
    assert [side - {150} for side in sides(after.data)] == list(sides(before.data))
    assert len(after.marks) == 151
