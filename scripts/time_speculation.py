"""Times greedy replies with and without a drafter, in turns, through the server.

python scripts/time_speculation.py
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from support.harness import SMOL, Server, serving, user
from support.samples import CHAT
from support.speculation_tasks import TASKS

NEW_CODE = "Write a Python class for a least-recently-used cache, with get and put methods."
TOPICS = ["tides", "bread", "chess", "glass", "bees", "maps", "coal", "jazz"]
FORMS = ["Explain the history of {}.", "Write a short story about {}."]
CROWD = [form.format(topic) for form in FORMS for topic in TOPICS]


def seconds(server: Server, prompts: list[str], tokens: int) -> float:
    def ask(prompt: str) -> None:
        server.post(CHAT, messages=[user(prompt)], temperature=0, max_tokens=tokens)

    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        list(pool.map(ask, prompts))
        return time.perf_counter() - start


def main() -> None:
    workloads = {name: [prompt] for name, prompt in TASKS.items()}
    workloads |= {"code": [NEW_CODE], "16-streams": CROWD}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--speculate", default="ngram")
    parser.add_argument("--tokens", type=int, default=110)
    parser.add_argument("--repetitions", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    args = parser.parse_args()
    with (
        serving(args.model, "--speculate", "off", device=args.device) as plain,
        serving(args.model, "--speculate", args.speculate, device=args.device) as drafting,
    ):
        for name in args.workloads:
            before = drafting.metrics()
            # The first pair puts the prompts in the cache.
            pairs = [
                [seconds(server, workloads[name], args.tokens) for server in (plain, drafting)]
                for _ in range(args.repetitions + 1)
            ]
            gains = [without / with_drafts for without, with_drafts in pairs[1:]]
            after = drafting.metrics()
            generated, drafted, accepted = (
                (after[f"kiln_{count}_total"] - before[f"kiln_{count}_total"]) / len(pairs)
                for count in ("generated_tokens", "draft_tokens", "draft_tokens_accepted")
            )
            print(
                f"{name}: {statistics.median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f}); "
                f"{generated:.0f} tokens, {accepted:.0f} of {drafted:.0f} drafted ones accepted"
            )


if __name__ == "__main__":
    main()
