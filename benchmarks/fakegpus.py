"""What fake GPUs add to a training step. Run: python benchmarks/fakegpus.py"""

import functools
import time

import hangsim

ROUNDS = 3
#: The width of a transformer layer, the tokens of a batch, and how many steps are timed.
SIZES = [(16, 16, 100), (64, 128, 50), (512, 512, 4)]


def quickest_steps(device: str) -> list[float]:
    """Milliseconds of processor time for forward, backward and AdamW, at each size."""
    import torch

    torch.set_num_threads(1)
    found = []
    for width, tokens, steps in SIZES:
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, device=device)
        batch = torch.randn(tokens // 8, 8, width, device=device)
        optimizer = torch.optim.AdamW(layer.parameters(), foreach=True)
        times = []
        for _ in range(steps):
            began = time.process_time()
            layer(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.process_time() - began)
        found.append(min(times) * 1000)
    return found


def main() -> None:
    rounds: dict[str, list[list[float]]] = {"cpu": [], "cuda": []}
    for _ in range(ROUNDS):
        for device, fake_gpus in (("cpu", None), ("cuda", 1)):
            job = functools.partial(quickest_steps, device)
            rounds[device] += hangsim.inject(job, ranks=1, fake_gpus=fake_gpus).results
    for at, (width, tokens, _) in enumerate(SIZES):
        plain, fake = (min(each[at] for each in rounds[device]) for device in rounds)
        print(
            f"{width} wide, {tokens} tokens: plain CPU {plain:.2f} ms, "
            f"fake GPU {fake:.2f} ms, {fake / plain:.2f} times"
        )


if __name__ == "__main__":
    main()
