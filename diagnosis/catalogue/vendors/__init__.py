"""What the layers below torch print: devices, networks, the system and its scheduler.

Each file holds one `VOCABULARY`, and is found by being here. May import the rest of `catalogue`,
but not `signs`.
"""
