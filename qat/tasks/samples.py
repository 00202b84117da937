"""A few greedy generations, by which a reader can judge a language model."""

from typing import Any

import torch

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "What is 12 times 12?",
)
OPENINGS = ("The sky is blue because", "def reverse(text):", "Once upon a time")
NEW_TOKENS = 32


@torch.no_grad()
def write_samples(model: Any, tokenizer: Any, device: torch.device) -> list[str]:
    """Each prompt with what the model writes after it."""
    if not hasattr(model, "generate"):
        return []
    is_chat = bool(tokenizer.chat_template)
    shown = [f"{question}\n" for question in QUESTIONS] if is_chat else list(OPENINGS)
    texts = [_asked(tokenizer, question) for question in QUESTIONS] if is_chat else shown
    prompts = tokenizer(texts, add_special_tokens=not is_chat)["input_ids"]
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1024
    new_tokens = min(NEW_TOKENS, positions // 2)
    width = min(max(map(len, prompts)), positions - new_tokens)
    ids = torch.tensor([([0] * width + prompt)[-width:] for prompt in prompts], device=device)
    lengths = torch.tensor(list(map(len, prompts)), device=device)
    written = model.generate(
        input_ids=ids,
        attention_mask=(torch.arange(width, device=device) >= width - lengths[:, None]).long(),
        max_new_tokens=new_tokens,
        do_sample=False,
        use_cache=True,
        pad_token_id=tokenizer.eos_token_id,
    )
    answers = tokenizer.batch_decode(written[:, width:], skip_special_tokens=True)
    return [prompt + answer for prompt, answer in zip(shown, answers, strict=True)]


def _asked(tokenizer: Any, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    try:
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
    except Exception:  # a template may raise anything, and no finished job should fail of that
        return question
