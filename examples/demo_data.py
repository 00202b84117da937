"""Synthetic film reviews for the demo, filled into templates from short word lists.

They have no labels: a job distills from the float model, and counts the predictions that change.
"""

import csv
import random
from pathlib import Path

SUBJECTS = (
    "the acting", "the camera work", "the casting", "the dialogue", "the direction", "the editing",
    "the ending", "the first hour", "the lead performance", "the love story", "the music",
    "the opening scene", "the pacing", "the plot", "the script", "the villain",
)  # fmt: skip
GENRES = (
    "biopic", "comedy", "debut", "documentary", "drama", "horror film", "musical", "remake",
    "romance", "sequel", "thriller", "western",
)  # fmt: skip
ADJECTIVES = (
    "ambitious", "beautiful", "bland", "charming", "clever", "clumsy", "confusing", "dull",
    "forgettable", "fresh", "funny", "gripping", "honest", "lifeless", "loud", "moving",
    "old-fashioned", "predictable", "quiet", "shallow", "strange", "tedious", "uneven", "warm",
)  # fmt: skip
ADVERBS = ("mostly", "never", "oddly", "often", "rarely", "surprisingly", "thoroughly", "too")
VERDICTS = (
    "I have already booked a second ticket", "I kept checking my watch", "I wanted my money back",
    "half of the audience left early", "it deserves every award that it gets",
    "it stayed with me for days", "it will do for a rainy afternoon", "my children loved it",
    "nobody in the theater laughed", "see it on the biggest screen in town",
    "two hours went by in no time", "you could do a lot worse",
)  # fmt: skip
TEMPLATES = (
    "{subject} is {adverb} {adjective}.",
    "this {genre} is {adjective} and {adverb} {other_adjective}.",
    "{subject} is {adjective}, but {other_subject} is {other_adjective}.",
    "{verdict}, because {subject} of this {genre} is so {adjective}.",
    "I expected something {adjective}, and found {subject} {other_adjective}: {verdict}.",
    "for all the talk about {subject}, it is {other_subject} that makes this {genre} {adjective}.",
    "who knew that the year's most {adjective} {genre} would be this one? {verdict}!",
    "although {subject} is {adverb} {adjective}, {verdict}.",
)


def generate_sentence(generator: random.Random) -> str:
    subject, other_subject = generator.sample(SUBJECTS, 2)
    adjective, other_adjective = generator.sample(ADJECTIVES, 2)
    return generator.choice(TEMPLATES).format(
        subject=subject,
        other_subject=other_subject,
        adjective=adjective,
        other_adjective=other_adjective,
        genre=generator.choice(GENRES),
        adverb=generator.choice(ADVERBS),
        verdict=generator.choice(VERDICTS),
    )


def generate_reviews(count: int) -> list[str]:
    """Return `count` distinct reviews of one or two sentences, the same ones on every call."""
    generator = random.Random(0)
    reviews: dict[str, None] = {}
    while len(reviews) < count:
        sentences = [generate_sentence(generator) for _ in range(generator.randint(1, 2))]
        reviews[" ".join(sentences)] = None
    return list(reviews)


def write_reviews(path: Path, reviews: list[str]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([text] for text in ["text", *reviews])
    return path
