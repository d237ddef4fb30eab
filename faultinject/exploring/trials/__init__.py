"""Runs the user's command again and again, each time in a fresh folder, and keeps what it did.

A `runner` makes one `trial` on the user's `terms`, under a `scheduler`, in a `workspace`. A trial
holds its ranks' `visits`, and how what it `saved` differs from a healthy run's. `rehearsal` makes
the healthy runs.
"""
