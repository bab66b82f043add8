import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketlm import PocketError
from pocketlm.data.series import read_series

EXPECTED = [[1200.5, -3.0], [1300.25, 4.5], [990.0, 0.125]]
SAVED_AS = {
    "clean": "date,load,heat\n2024-01-12,1200.5,-3\n2024-01-13,1300.25,4.5\n2024-02-01,990,0.125\n",
    "german": "Werte 2024;;\r\n\r\ndate;load;heat\r\n12.01.2024;1.200,5;-3\r\n"
    "13.01.2024;1.300,25;4,5\r\n;;\r\n01.02.2024;990;0,125\r\n",
    "grouped": 'date,load,heat\n"Jan 12, 2024","1,200.50",−3\n'
    '"Jan 13, 2024","1,300.25",4.5\n"Feb 1, 2024",990,0.125\nTotal,3490.75,1.625',
    "newest first": "date\tload\theat\n2/1/2024\t990\t0.125\n"
    "1/13/2024\t1300.25\t4.5\n1/12/2024\t1200.5\t-3\n",
    "logger": '"TOA5","hut",1234,5,"x"\nTIMESTAMP,load,heat\nTS,kW,Deg C\n,Avg,Smp\n'
    "2024-01-12 01:00,1200.5,-3\n2024-01-13 01:00,1300.25,4.5\n2024-02-01 01:00,990,0.125\n",
    "units": "time,load,heat\ns,kW,°C\n0,1200.5,-3\n1,1300.25,4.5\n2,990,0.125\n",
    "commented": "# the site; its staff\n" * 300 + "load\theat\n1200.5\t-3\n1300.25\t4.5\n990\t0.125\n",
    "indexed": "# a comment\n,site,load,heat\n0,a,1200.5,-3\n1,a,1300.25,4.5\n2,a,990,1.25e-1\n",
}


def read(tmp_path, text):
    (tmp_path / "series.csv").write_bytes(text.encode("utf-8-sig"))
    return read_series(tmp_path / "series.csv")


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_same_series(form, tmp_path):
    names, values = read(tmp_path, SAVED_AS[form])
    assert (names, values.tolist()) == (["load", "heat"], EXPECTED)


@given(
    values=st.lists(st.tuples(*[st.floats(-1e20, 1e20)] * 2), min_size=3, max_size=9),
    separator=st.sampled_from(",;\t|"),
)
def test_numbers_without_a_header_come_back_exactly(values, separator, tmp_path_factory):
    text = "\n".join(separator.join(map(repr, row)) for row in values)
    assert np.array_equal(read(tmp_path_factory.mktemp("table"), text)[1], values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,high\n5,6\n7,8", "line 3: column 'b' holds 'high'"),
        ("d,b\n2024-01-13,1\nSubtotal,1\n2024-01-14,3\n2024-01-15,4", "line 3: this row has no date"),
        ("a,b\n1,2\n3,4,5\n5,6\n7,8", "line 3: 3 cells"),
        ("a,b\nx,y\nz,w", "no column of numbers"),
        ("date,b\n2024-01-13,1\n2024-01-13,2\n2024-01-14,3\n2024-01-14,4", "several rows for one"),
        ("a\tb\n1,200\t1\n1,300\t2\n1,100\t3", "1,200 may have decimals or thousands"),
        ("", "no column of numbers"),
        ("date,b\n2024-01-13,1\n2024-03-15,2\n2024-02-14,3", "sort them by date"),
    ],
)
def test_a_bad_table_is_named(text, message, tmp_path):
    with pytest.raises(PocketError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("gap", ["", "NaN", "n/a", "#N/A", "-"])
def test_a_long_gap_keeps_its_column_and_its_rows(gap, tmp_path):
    text = "a,b\n" + "".join(f"{row % 7},{gap if 140 < row < 210 else -row}\n" for row in range(300))
    names, values = read(tmp_path, text)
    assert (names, np.isnan(values).sum(0).tolist(), values[-1].tolist()) == (
        ["a", "b"],
        [0, 69],
        [5, -299],
    )


@pytest.mark.parametrize(
    ("rows", "first"), [("20,125;7", [20.125, 7]), ('"20,125",7', [20_125, 7]), ("20.125;7,5", [20_125, 7.5])]
)
def test_three_digits_after_a_mark(rows, first, tmp_path):
    assert read(tmp_path, f"{rows}\n" * 3)[1][0].tolist() == first
