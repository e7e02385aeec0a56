"""A small recommender that runs the experiment in the config from `evenhand init`, on simulated visitors.

$ evenhand init && evenhand serve --config experiments.yaml
$ python docs/recommender.py http://127.0.0.1:8000
$ evenhand results personal-ranking
"""

import random
import sys

import evenhand

GENRES = ["comedy", "crime", "drama", "fantasy", "horror"]
FILMS = [(f"film-{number}", GENRES[number % len(GENRES)]) for number in range(100)]  # most popular first
DEFAULTS = {"model": "popular", "slate_size": 10}
VISITORS = 4000
CHANCE = random.Random(1)


def recommend(client: evenhand.Client, user: str, country: str, taste: str) -> list[tuple[str, str]]:
    """The request handler. It gets the defaults, and no exception, if Evenhand is down."""
    params = client.assign(user, attributes={"country": country})
    personal = params["model"] == "personal"
    ranked = sorted(FILMS, key=lambda film: personal and film[1] != taste)
    latency_ms = CHANCE.lognormvariate(3, 0.3)  # time your real model here
    client.track("latency", user, value=latency_ms, request=params.id)
    if CHANCE.random() < 0.02:  # as if the model had failed
        client.track("error", user, request=params.id)
    return ranked[: params["slate_size"]]


def main(url: str) -> None:
    with evenhand.Client(url, local=True, defaults=DEFAULTS) as client:
        if not client.wait_until_ready():
            sys.exit(f"No config came from {url}. Start `evenhand serve --config experiments.yaml`.")
        for number in range(VISITORS):
            user, taste = f"visitor-{number}", CHANCE.choice(GENRES)
            for film, genre in recommend(client, user, CHANCE.choice(["DE", "US"]), taste):
                if CHANCE.random() < (0.03 if genre == taste else 0.01):
                    client.track("click", user, item=film)
                    if CHANCE.random() < 0.2:
                        client.track("purchase", user, value=3.99, item=film)
    print(f"Sent {client.stats.sent} events. See them with: evenhand results personal-ranking")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python docs/recommender.py URL")
    main(sys.argv[1])
