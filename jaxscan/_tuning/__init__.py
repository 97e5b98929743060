"""Schedules: what they are, which one a call gets, and how `explain` and `autotune` work.

- schedule.py has what a user may fix, and plan.py what a back end's planner makes of that.
- store.py keeps the schedules that `autotune` has found.
- dispatch.py chooses among those for each kernel call.
- loop_schedule.py applies a schedule to a loop, and forms.py chooses the form of a sequence layer.
- inspection.py finds the calls in a function, and report.py describes them.
- candidates.py draws schedules for a call, search.py times them, and agreement.py checks them.
- winners.py does so for every call, and stores what wins.
"""
