import gzip
import hashlib
import struct

import numpy as np
import pytest

import pocketlm
from pocketlm import PocketError
from pocketlm.tasks import forecast, mnist, synthetic
from pocketlm.tasks.base import UNSCORED


def rng():
    return np.random.default_rng(0)


def test_selective_copying_asks_for_the_content_in_order():
    for tokens, targets in zip(*synthetic.SelectiveCopying().test_examples(rng()), strict=True):
        assert tokens[tokens < 32].tolist() == targets[-8:].tolist()
        assert len(tokens) == 128 and (tokens[-8:] == 33).all() and (targets[:-8] == UNSCORED).all()


def test_induction_asks_for_the_value_after_a_key():
    for tokens, targets in zip(*synthetic.Induction().test_examples(rng()), strict=True):
        pairs = {key: tokens[at + 1] for at, key in enumerate(tokens[:-8]) if 32 <= key < 64}
        assert len(pairs) == 8
        assert [pairs[key] for key in tokens[-8:]] == targets[-8:].tolist()


def test_a_curriculum_grows_to_the_full_length():
    task = synthetic.Induction(curriculum=True)
    lengths = [task.training_examples(rng(), 2, progress).inputs.shape[1] for progress in (0, 0.25, 0.5, 1)]
    assert lengths == [24, 56, 128, 128]


@pytest.mark.parametrize(
    ("name", "mixer", "options"),
    [
        ("increment", "gamma", {}),
        ("selective-copying", "selective", {"items": 3}),
        ("induction", "delta", {"items": 3, "curriculum": True}),
    ],
)
def test_a_suitable_mixer_learns_each_task(name, mixer, options):
    assert pocketlm.task(name, mixer=mixer, steps=300, length=24, classes=8, **options)["accuracy"] > 0.97


def test_a_mixer_that_cannot_see_the_items_stays_near_chance():
    assert pocketlm.task("selective-copying", mixer="conv", steps=40, items=2)["accuracy"] < 0.1


def idx(array):
    return (
        struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        + array.astype(np.uint8).tobytes()
    )


@pytest.fixture
def digits(tmp_path):
    """Images of 4 x 4 whose class is the place of their bright pixel."""
    random, folder = rng(), tmp_path / "digits"
    folder.mkdir()
    for part, count in (("train", 400), ("t10k", 70)):
        labels = random.integers(4, size=count)
        images = random.integers(40, size=(count, 16)) + 200 * np.eye(16)[labels]
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images.reshape(-1, 4, 4))))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))
    return folder


def test_permuted_images_are_learned_and_every_test_image_is_scored(digits):
    result = pocketlm.task("permuted-mnist", data=digits, steps=150)
    assert (result["scored"], result["length"]) == (70, 16)
    assert result["accuracy"] > 0.9


def test_a_cut_idx_file_is_named(digits):
    path = digits / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(PocketError, match=r"t10k-images.* not a whole"):
        mnist.PermutedMnist(digits)


def test_a_download_is_kept_only_with_the_right_checksum(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(mnist, "MIRROR", digits.as_uri() + "/")
    with pytest.raises(PocketError, match="wrong checksum"):
        mnist.download(tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
    sums = {
        path.stem: hashlib.sha256(gzip.decompress(path.read_bytes())).hexdigest() for path in digits.iterdir()
    }
    monkeypatch.setattr(mnist, "CHECKSUMS", sums)
    assert mnist.PermutedMnist(mnist.download(tmp_path / "cache")).length == 16
    monkeypatch.setattr(mnist, "MIRROR", (tmp_path / "absent").as_uri() + "/")
    with pytest.raises(PocketError, match=r"cannot download.*--data"):
        mnist.download(tmp_path / "other")


def test_a_series_is_split_in_time_before_it_is_standardised(tmp_path):
    (tmp_path / "ramp.csv").write_text("level\n" + "\n".join(map(str, range(1000))))
    series, past = forecast.Series(tmp_path / "ramp.csv", 40), np.arange(800)

    def rows(values):
        return np.rint(values * past.std() + past.mean()).ravel()

    assert rows(series.training_examples(rng(), 5000, 0).targets).max() == 799
    test = series.test_examples(rng())
    assert np.isnan(rows(test.targets)[:10]).all()
    assert rows(test.targets)[10:].tolist() == list(range(800, 1000))
    assert rows(test.inputs[:, -30:])[10:].tolist() == list(range(799, 999))


def test_a_forecast_beats_repeating_and_plots_any_column_name(tmp_path):
    wave = np.sin(np.arange(2000) * 0.7)
    (tmp_path / "wave.csv").write_text("$\\bad{name$\n" + "\n".join(map(str, wave)))
    result = pocketlm.task(
        "forecast", data=tmp_path / "wave.csv", length=32, steps=100, plot=tmp_path / "plot.png"
    )
    assert result["repeat_last_mse"] == pytest.approx(2 - 2 * np.cos(0.7), rel=0.02)
    assert result["linear_mse"] < 1e-4 < result["repeat_last_mse"] / 10 > result["mse"]
    with pytest.raises(PocketError, match="new file name"):
        pocketlm.task("forecast", plot=tmp_path / "plot.png")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("inducton", {}, "did you mean induction"),
        ("previous", {"items": 3}, "--items does not apply"),
        ("induction", {"length": 10}, "needs 24"),
        ("forecast", {"size": "huge"}, "unknown size"),
        ("previous", {"set": {"stat_size": 3}}, "did you mean state_size"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(PocketError, match=message):
        pocketlm.task(name, **options)


@pytest.mark.parametrize("size", forecast.SIZES)
def test_the_linear_baseline_is_a_real_one(size):
    task = forecast.Sinusoids(size)
    test = task.test_examples(np.random.default_rng(1))
    scores = task.scores(test, test.targets, task.baselines(test))
    assert scores["mse"] == 0 and 0.0025 < scores["linear_mse"] < scores["repeat_last_mse"] / 5


def test_fault_codes_counters_and_dead_columns_are_left_out(tmp_path):
    rows = [[3600 * at, at % 7, 990 + at % 11, at % 3 if at < 150 else ""] for at in range(200)]
    rows[20][1] = rows[190][1] = -9999
    (tmp_path / "a.csv").write_text(
        "when,heat,pressure,dead\n" + "\n".join(",".join(map(str, r)) for r in rows)
    )
    last = forecast.Series(tmp_path / "a.csv").last_rows()
    assert last[-1] == {"heat": 199 % 7, "pressure": 991} and np.isnan(last[-10]["heat"])
    assert 999 in [row["pressure"] for row in last]
    assert forecast.Series(tmp_path / "a.csv", column=["pressure"]).last_rows()[-1] == {"pressure": 991}
