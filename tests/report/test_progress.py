import sys

import tqdm

from rbjax.report.progress import advance_progress, show_progress


def test_only_large_work_advances_the_bar(monkeypatch):
    bars, original_tqdm = [], tqdm.tqdm

    def record_bar(**options):
        bars.append(original_tqdm(**{**options, "disable": False, "delay": 0, "file": sys.stdout}))
        return bars[-1]

    monkeypatch.setattr(tqdm, "tqdm", record_bar)
    advance_progress(1e9)
    with show_progress("tau", 1e9):
        advance_progress(1.0)
        assert not bars
        advance_progress(4e8)
        assert str(bars[0]).startswith("tau:  40%")
        advance_progress(9e8)
        assert bars[0].n == 1e9
