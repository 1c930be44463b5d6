"""Whatever is wrong in a manifest is refused at load with the file's name, and older ones give up their word order."""

import copy
import json
import math

import numpy as np
import pytest

from classify.paths import STORED
from tae_fast.classify import load
from tae_fast.classify.errors import InputError

MISSING = object()
JUNK = MISSING, None, True, -1, 0, 1.5, 1e308, 10**400, math.nan, math.inf, "", "x", "\ud83d", [], [None], {}, {"a": 1}


@pytest.fixture
def folder(tmp_path, no_plot):
    load(STORED / "version-3").save(tmp_path / "model")
    return tmp_path / "model"


def places(value, path=()):
    """The path of every entry, and of the first item of every list."""
    keys = value if isinstance(value, dict) else range(min(1, len(value))) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def write_damaged(folder, manifest, path, junk):
    parent = manifest = copy.deepcopy(manifest)
    for key in path[:-1]:
        parent = parent[key]
    if junk is MISSING:
        del parent[path[-1]]
    else:
        parent[path[-1]] = junk
    (folder / "model.json").write_text(json.dumps(manifest))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("version", [3, 4])
def test_any_junk_in_any_field_is_refused_or_does_no_harm(folder, version):
    if version == 3:
        for path in (STORED / "version-3").iterdir():
            (folder / path.name).write_bytes(path.read_bytes())
    manifest, refused = json.loads((folder / "model.json").read_bytes()), 0
    for path in places(manifest):
        for junk in JUNK:
            write_damaged(folder, manifest, path, junk)
            try:
                model = load(folder)
            except InputError as error:
                assert str(folder) in str(error), (path, junk)
                refused += 1
                continue
            scores = model.predict_proba(["the rain", "zqzq", "the"])
            assert ((scores >= 0) & (scores <= 1)).all(), (path, junk)
            json.dumps(
                model.predict(["the rain"], threshold=0.1, evidence=True), allow_nan=False, ensure_ascii=False
            ).encode()
    assert refused > 1000


@pytest.mark.parametrize(
    "path, junk, cause",
    [
        (("rarities", 0), math.nan, "'rarities' must be 143 numbers"),
        (("rarities",), [], "'rarities' must be 143 numbers"),
        (("label_counts", 0), 24, "'label_counts' must be 5 numbers from 0 to 23"),
        (("calibration", 0), 1e308, "'calibration' must be"),
        (("precisions",), [[0.9, 0.8], [0.5, 0.2]], "rising order"),
        (("settings", "leading_words"), MISSING, "lacks leading_words"),
        (("settings", "head"), "summed", "normalize.mean"),
        (("words", 0), MISSING, "'rarities' must be 142 numbers"),
        (("runs", 0), MISSING, "embedding.weight"),
        (("label_names",), {"": ["name"]}, "'label_names' must be"),
        (("run", "history"), [], "'history' must be"),
    ],
)
def test_the_error_names_the_field(folder, path, junk, cause):
    write_damaged(folder, json.loads((folder / "model.json").read_bytes()), path, junk)
    with pytest.raises(InputError, match=cause):
        load(folder)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_saving_an_older_model_again_drops_the_order_of_its_words_and_keeps_its_answers(version, tmp_path, no_plot):
    old = json.loads((STORED / f"version-{version}/model.json").read_bytes())
    load(STORED / f"version-{version}").save(tmp_path / "new")
    new = json.loads((tmp_path / "new/model.json").read_bytes())
    assert old["words"] != new["words"] == sorted(old["words"]) and new["runs"] == sorted(old.get("runs", []))
    assert not {"profiles", "row_order"} & new.keys()
    for text, expected in json.loads((STORED / f"version-{version}-predictions.json").read_text("utf-8")).items():
        np.testing.assert_allclose(load(tmp_path / "new").predict([text], 3)[0].scores, [*expected.values()], atol=1e-4)
