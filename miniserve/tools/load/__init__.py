"""The load generator behind `miniserve load`.

`request.py` and `bodies.py` say what to send, and `schedule.py` when. `generator.py` sends it, and
records each outcome in `results.py`. `thresholds.py` judges a run, and `search.py` repeats runs to
find the highest rate. `display.py` shows the results, with the count from `replica_count.py`.
"""
