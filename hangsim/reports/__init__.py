"""Shows results: in the `terminal`, as `pages`, and as `progress` while they are worked out.

May import `reviewing`, `experiments`, `diagnosis` and `scenarios`. It plays no scenario itself.
Nothing is imported here, so that a command that only prints does not load jinja2.
"""
