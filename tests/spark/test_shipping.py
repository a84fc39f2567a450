"""Executors get all that a model is made of."""

import pytest

from support.answers import assert_same
from support.pickles import adapted, pickled
from support.spark import session, why_no_spark


@pytest.mark.slow
def test_an_adapter_in_a_subfolder_goes_with_its_pickled_base(zoo, tmp_path):
    if reason := why_no_spark():
        pytest.skip(reason)
    import memfit.spark

    base, rows = pickled(zoo(), tmp_path / "base", "sharded"), ["Anna lives in Paris.", "Where is my card?"]
    adapted(base, tmp_path / "models/lora", "classify", saving={"safe_serialization": False})
    wanted = list(memfit.load(tmp_path / "models/lora").predict(rows))
    with session(tmp_path, "local-cluster[1,1,512]", {"spark.executor.memoryOverhead": "1280m"}) as spark:
        df = spark.createDataFrame([(text,) for text in rows], "text string")
        found = memfit.spark.predict(df, tmp_path / "models", subfolder="lora")
        base.rename(tmp_path / "gone")
        assert_same([[one.asDict() for one in row[-1]] for row in found.collect()], wanted)
