from importlib import import_module

import pytest

import memfit


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """`memfit.train` in an empty folder, drawing nothing. With `leanest`, by its leanest way."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)

    def run(model, inputs, output, leanest=False, **options):
        usual = {"threads": 1, "max_row_bytes": "64KiB", "cache_dir": "cache", "quiet": True}
        with monkeypatch.context() as patch:
            if leanest:
                method = import_module("memfit.train.finetune.method")
                plan = method.make_plan

                def streamed(ways, *rest):
                    return plan([min((way for way in ways if way.streamed), key=lambda way: way[:3])], *rest)

                patch.setattr(method, "make_plan", streamed)
            return memfit.train(model, inputs, output, **usual | options)

    return run
