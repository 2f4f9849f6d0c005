"""The load generator behind `miniserve load`.

`request.py` says what to send and `schedule.py` when. `generator.py` sends it, and records each
outcome in `results.py`. `display.py` shows the results, with the count from `replica_count.py`.
"""
