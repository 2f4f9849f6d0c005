"""`simulate --tune`: the search for the cheapest settings that meet a goal.

`goal.py` judges a run. `ladders.py` lists the settings to try, and `search.py` tries them.
`cost_plot.py` draws what was tried.
"""
