"""What the libraries on top of torch.distributed print.

Each file holds one `VOCABULARY`, and is found by being here. May import the rest of `catalogue`,
but not `signs`.
"""
