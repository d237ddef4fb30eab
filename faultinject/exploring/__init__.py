"""Searches a job for the faults that it does not withstand.

    search | single    the whole search; one trial, as `inject` and a written test make it
    casebook           makes one finding of each cause, and has it confirmed
    writing            a finding as a command, and as a test
    ordering           which fault to try where, and when
    places             folds what a healthy job did into the places that stand for all of it
    verdicts           how a trial ended, and why
    trials             runs the job
    result             the Exploration

May import `injection` and all that is below it.
"""
